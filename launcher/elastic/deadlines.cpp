#include "launcher/elastic/deadlines.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTimeToName = 60s;

}  // namespace

void Deadlines::note_training(const Worker& worker, Duration now) {
  if (!start_up_) start_up_ = std::chrono::floor<std::chrono::seconds>(now - worker.started_at);
}

Deadlines::Losses Deadlines::find_late(const Round& round, Duration now) {
  Losses late;
  find_stragglers(round, now, late);
  find_late_newcomers(now, late);
  return late;
}

// A member that is busy after the end of its training keeps nobody waiting, and is left alone.
void Deadlines::find_stragglers(const Round& round, Duration now, Losses& late) {
  if (!round.first_enlisted_at || round.is_closed) return;
  const bool is_start = round.number == 0;
  const Workers stragglers =
      workers_.select(is_start ? &Worker::is_starting_founder : &Worker::is_in_round);
  if (stragglers.empty()) return;
  const Duration waited = now - *round.first_enlisted_at;
  const Duration limit = std::max(rules_.timeout, is_start ? rules_.start_timeout : 0s);
  const char* task = is_start ? "call init()" : "leave the last round";
  if (waited >= limit) {
    const Loss loss{Loss::Kind::Kill, EXIT_FAILURE,
                    concat("did not ", task, " within ", in_seconds(limit)), now};
    for (Worker* worker : stragglers) late.emplace_back(worker, loss);
  } else if (waited >= kTimeToName && std::exchange(named_round_, round.number) != round.number) {
    actions_.lines.push_back(concat(
        "the next round has waited ", in_seconds(kTimeToName), " for ", name_workers(stragglers),
        " to ", task, ". After ", in_seconds(limit), " (--elastic-timeout), it goes on without."));
  }
}

// A program may load its data for an hour, so only the time beyond the first start-up counts.
void Deadlines::find_late_newcomers(Duration now, Losses& late) {
  if (!start_up_) return;
  const Duration limit = *start_up_ + std::max(rules_.timeout, rules_.start_timeout);
  for (Worker* worker : workers_.select(&Worker::is_coming)) {
    const Duration age = now - worker->started_at;
    const char* task =
        worker->stage == Worker::Stage::Starting ? "call init()" : "enter its training function";
    if (age >= limit) {
      late.emplace_back(worker, Loss{Loss::Kind::Kill, EXIT_FAILURE,
                                     concat("did not ", task, " within ", in_seconds(limit)), now});
    } else if (age >= *start_up_ + kTimeToName && !std::exchange(worker->is_named_as_late, true)) {
      actions_.lines.push_back(concat(
          worker->name(), " has yet to ", task, ", ", in_seconds(*start_up_ + kTimeToName),
          " after its start. After ", in_seconds(limit), " (--elastic-timeout), it is replaced."));
    }
  }
}

std::optional<std::string> Deadlines::wait_for(const Shortage& shortage, const Round& round,
                                               Duration now) {
  if (!short_since_) short_since_ = now;
  const Duration waited = now - *short_since_;
  const bool is_over = waited >= rules_.timeout;
  // The discovery script gets a moment for its first answer.
  if (!is_over && (has_named_shortage_ || (shortage.is_of_slots && waited < 1s)))
    return std::nullopt;
  const int lacking = shortage.needed - shortage.present;
  std::string what =
      concat(lacking, " more ", shortage.is_of_slots ? "slot" : "rank", lacking > 1 ? "s" : "");
  if (round.number == 0) {
    what += concat(", to start with ", shortage.needed, '.');
  } else if (shortage.needed > rules_.min_np) {
    what += concat(", to take over the state from ",
                   name_workers(workers_.select(&Worker::is_survivor)), '.');
  } else {
    what += concat(", since --min-np is ", shortage.needed, '.');
  }
  what += slots_.explain_closed_hosts(now);
  has_named_shortage_ = true;
  if (!is_over) {
    const std::string events = log_.take_events();
    actions_.lines.push_back(concat(events, events.empty() ? "waiting" : "Waiting", " up to ",
                                    in_seconds(rules_.timeout), " for ", what));
    return std::nullopt;
  }
  if (const Workers coming = workers_.select(&Worker::is_coming); !coming.empty())
    what += concat(" Still starting: ", coming.front()->name(),
                   coming.size() > 1 ? " and others." : ".");
  return concat("giving up after waiting ", in_seconds(rules_.timeout), " (--elastic-timeout) for ",
                what);
}

void Deadlines::end_shortage() {
  short_since_.reset();
  has_named_shortage_ = false;
}

}  // namespace halay::launcher
