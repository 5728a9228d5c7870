#include "launcher/job/waits.h"

#include <algorithm>
#include <map>
#include <utility>

#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using Stage = RankState::Stage;

bool reached(Duration age, Duration limit) {
  return limit.count() > 0 && age >= limit;
}

// The running rank that has been in `stage` longest, or null.
const RankState* first_in(const RankStates& ranks, Stage stage) {
  const RankState* first = nullptr;
  for (const RankState& rank : ranks) {
    if (rank.stage != stage || !rank.is_running()) continue;
    if (first == nullptr || rank.stage_since < first->stage_since) first = &rank;
  }
  return first;
}

std::string name_stopped(const RankStates& ranks) {
  return name_ranks(ranks,
                    [](const RankState& rank) { return rank.is_running() && rank.stopped_since; });
}

}  // namespace

std::string explain_skipped_init(const RankStates& ranks) {
  return name_ranks(ranks, &RankState::has_skipped_init) +
         " exited without calling init(), which other ranks did.";
}

// Ranks that have just started may still be loading.
Duration Waits::for_start(Duration limit) const {
  return limit > 0s ? std::max(limit, limits_.start) : 0s;
}

std::optional<Waits::Finding> Waits::find_lost_hosts(RankStates& ranks, Duration now) const {
  std::map<std::string, Duration> last_sign;
  for (const RankState& rank : ranks) {
    if (!rank.is_connected || rank.is_done) continue;
    // Knocks excuse a connection only for as long as TCP can pause after a cut.
    const Duration knock = std::min(rank.last_knock, rank.last_heard + 2 * limits_.liveness.limit);
    last_sign[rank.host] = std::max({last_sign[rank.host], rank.last_heard, knock});
  }
  const auto is_lost = [&](const RankState& rank) {
    return rank.is_connected && !rank.is_done &&
           limits_.liveness.is_lost(now - last_sign[rank.host]);
  };
  const std::string lost = name_ranks(ranks, is_lost);
  if (lost.empty()) return std::nullopt;
  for (RankState& rank : ranks) {
    if (is_lost(rank)) rank.is_lost = rank.is_done = true;
  }
  return Finding{concat("a host is down, stopped or cut off: nothing has been heard for ",
                        in_seconds(limits_.liveness.limit), " from ", lost, '.'),
                 true};
}

std::optional<Waits::Finding> Waits::look(const RankStates& ranks, Duration now) {
  if (auto finding = watch_start(ranks, now)) return finding;
  if (auto finding = watch_init(ranks, now)) return finding;
  return has_mpi_ ? watch_finalize(ranks, now) : watch_exit(ranks, now);
}

std::optional<Waits::Finding> Waits::watch_start(const RankStates& ranks, Duration now) {
  const auto is_missing = [](const RankState& rank) { return rank.stage == Stage::NotStarted; };
  const long started = std::ssize(ranks) - std::ranges::count_if(ranks, is_missing);
  if (std::exchange(started_, started) != started) last_start_ = now;
  if (started == std::ssize(ranks) || !reached(now - last_start_, limits_.start))
    return std::nullopt;
  return Finding{
      concat("the start takes too long: after ", in_seconds(limits_.start), ", ",
             has_mpi_ ? "mpirun" : "halayrun", " has not started ", name_ranks(ranks, is_missing),
             ". If the hosts are only slow, raise --start-timeout."),
      true};
}

std::optional<Waits::Finding> Waits::watch_init(const RankStates& ranks, Duration now) {
  const RankState* first = first_in(ranks, Stage::InInit);
  if (first == nullptr) return std::nullopt;
  const Duration waited = now - first->stage_since;
  // A moment later, since an init() that fails at once has its own message.
  if (waited >= 1s && std::ranges::any_of(ranks, &RankState::has_skipped_init))
    return Finding{explain_skipped_init(ranks), true};
  const std::string gone = name_ranks(
      ranks, [&](const RankState& rank) { return rank.left_cleanly && rank.inits < first->inits; });
  if (waited >= 1s && !gone.empty())
    return Finding{gone + " exited without calling init() again, which other ranks did.", true};
  const bool is_over = reached(waited, for_start(limits_.stall_timeout));
  if (!is_over && !reached(std::min(waited, now - last_report_), for_start(limits_.stall_report)))
    return std::nullopt;
  last_report_ = now;

  const auto is_inside = [](const RankState& rank) { return rank.stage == Stage::InInit; };
  const std::string stopped = name_stopped(ranks);
  const std::string late =
      name_ranks(ranks, [&](const RankState& rank) { return rank.inits < first->inits; });
  std::string text =
      concat("init() has waited ", waited / 1s, " s on ", name_ranks(ranks, is_inside), ". ");
  if (!stopped.empty()) {
    text += "A signal has stopped " + stopped + '.';
  } else if (!late.empty()) {
    text += "It has not been called on " + late + '.';
  } else if (!has_mpi_ &&
             std::ranges::count(ranks, first->host, &RankState::host) == std::ssize(ranks)) {
    text += "All ranks have called it, so their host may be overloaded.";
  } else {
    text += concat(
        "All ranks have called it, so ", has_mpi_ ? "MPI" : "UCX",
        " may be unable to connect them: check the firewalls, or choose --network-interfaces.");
  }
  return Finding{is_over ? text + " Giving up." : text, is_over};
}

// A rank that is still working is named once, and waited for without a limit.
std::optional<Waits::Finding> Waits::watch_finalize(const RankStates& ranks, Duration now) {
  const RankState* first = first_in(ranks, Stage::InFinalize);
  if (first == nullptr) return std::nullopt;
  Duration last_entry{0}, longest_stop{0};
  const auto is_working = [](const RankState& rank) {
    return rank.is_running() && rank.stage < Stage::InFinalize && !rank.stopped_since;
  };
  for (const RankState& rank : ranks) {
    if (!rank.is_running()) continue;
    last_entry = std::max(last_entry, rank.stage_since);
    if (rank.stopped_since)
      longest_stop =
          std::max(longest_stop, now - std::max(*rank.stopped_since, first->stage_since));
  }
  const Duration waited = now - first->stage_since;
  const bool has_workers = std::ranges::any_of(ranks, is_working);
  const bool is_over =
      !has_workers && (reached(longest_stop, limits_.stall_timeout) ||
                       reached(now - last_entry, for_start(limits_.stall_timeout)));
  if (!is_over && !reached(std::min(waited, now - last_report_), limits_.stall_report))
    return std::nullopt;
  last_report_ = now;

  std::string text = concat("MPI_Finalize has waited ", waited / 1s, " s");
  if (const std::string stopped = name_stopped(ranks); !stopped.empty()) {
    text += " for " + stopped + ", which a signal has stopped.";
  } else if (has_workers) {
    if (std::exchange(has_named_workers_, true)) return std::nullopt;
    text += " for " + name_ranks(ranks, is_working) + ", where the program is still running.";
  } else if (reached(now - last_entry, for_start(limits_.stall_report)) || is_over) {
    text += ", though all ranks have called it.";
  } else {
    return std::nullopt;
  }
  return Finding{is_over ? text + " Giving up." : text, is_over};
}

// Without MPI, each rank exits by itself, so it is halayrun that waits. The rules are the same.
std::optional<Waits::Finding> Waits::watch_exit(const RankStates& ranks, Duration now) {
  Duration first_exit = Duration::max(), first_stop = Duration::max();
  for (const RankState& rank : ranks) {
    if (rank.left_cleanly && rank.stage == Stage::Finalized)
      first_exit = std::min(first_exit, rank.stage_since);
    if (rank.is_running() && rank.stopped_since)
      first_stop = std::min(first_stop, *rank.stopped_since);
  }
  if (first_exit > now) return std::nullopt;
  const std::string stopped = name_stopped(ranks);
  const std::string working = name_ranks(
      ranks, [](const RankState& rank) { return rank.is_running() && !rank.stopped_since; });
  const Duration waited = now - first_exit;
  const bool is_over = working.empty() && !stopped.empty() &&
                       reached(now - std::max(first_exit, first_stop), limits_.stall_timeout);
  if (!is_over && !reached(std::min(waited, now - last_report_), limits_.stall_report))
    return std::nullopt;
  last_report_ = now;

  const std::string text = concat("the end of the job has waited ", waited / 1s, " s for ");
  if (!stopped.empty()) {
    return Finding{
        concat(text, stopped, ", which a signal has stopped.", is_over ? " Giving up." : ""),
        is_over};
  }
  if (working.empty() || std::exchange(has_named_workers_, true)) return std::nullopt;
  return Finding{text + working + ", where the program is still running."};
}

}  // namespace halay::launcher
