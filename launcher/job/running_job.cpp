#include "launcher/job/running_job.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "launcher/job/job_signals.h"

namespace halay::launcher {
using namespace std::chrono_literals;

RunningJob::RunningJob(Spawner& spawner, Hub& hub, Monitor monitor, Duration grace_period,
                       std::string timeline, bool has_caller)
    : spawner_(spawner),
      hub_(hub),
      signals_(signals_to_handle()),
      relay_(spawner.plan(), hub, has_caller),
      store_(hub),
      monitor_(std::move(monitor)),
      grace_(grace_period),
      timeline_(std::move(timeline)) {
  const std::size_t ranks = monitor_.ranks().size();
  if (has_caller) caller_.emplace(hub, static_cast<int>(ranks), Relay::window_for(ranks));
}

int RunningJob::run() {
  while (!released_at_ || !spawner_.status()) step();
  return conclude({relay_, caller_, grace_, now_, [this] { step(); }}, [this] { return judge(); });
}

void RunningJob::step() {
  Poller poller;
  poller.watch(signals_.file());
  hub_.watch(poller);
  relay_.watch(poller);
  if (caller_) caller_->watch(poller);
  spawner_.watch(poller);
  poller.wait(kTick);
  now_ = clock_.advance();

  take_signals(signals_, hub_, grace_, now_);
  if (relay_.writer().error() == EPIPE) grace_.take_signal(SIGPIPE, now_);
  for (const Hub::Arrival& arrival : hub_.receive(poller)) {
    const StringList report = arrival.message.words();
    relay_.take(arrival, now_);
    if (caller_) caller_->take(arrival);
    store_.take(arrival);
    monitor_.take(arrival.rank, report, now_);
    // It has missed the orders, and has nothing to save.
    if (report[0] == "hello" && grace_.has_begun()) hub_.send(arrival.rank, Message::of({"kill"}));
  }
  for (const SpawnerMessage& message : spawner_.receive()) {
    if (message.was_terminated) {
      if (!is_ignored(SIGTERM)) grace_.take_signal(SIGTERM, now_);
    } else if (!released_at_ || grace_.signal() == 0) {
      monitor_.take(message);
    }
  }
  if (!grace_.is_over()) bad_ending_ = monitor_.bad_ending();
  if (const auto status = spawner_.status()) monitor_.take_spawners_end(*status);
  relay_.advance(poller, grace_.has_begun());

  if (now_ - last_tick_ >= kTick) {
    last_tick_ = now_;
    relay_.console().tick(now_);
    if (!released_at_) monitor_.tick(now_);
    grace_.tick(monitor_.ranks(), now_);
  }
  if (caller_) serve_caller();
  if (monitor_.trouble()) grace_.take_failure(*monitor_.trouble(), now_);
  for (const StringList& order : grace_.take_orders()) hub_.send_to_all(order);
  const std::string lines = monitor_.take_messages() + grace_.take_messages();
  if (!lines.empty()) relay_.console().interject(lines);
  release_supervisors();
}

void RunningJob::serve_caller() {
  if (monitor_.trouble()) caller_->take_trouble();
  caller_->advance();
  if (caller_->is_gone()) grace_.take_signal(SIGHUP, now_);
}

// mpirun would end the other ranks when a supervisor exits, so all stay until the end. The
// exception is a rank that has succeeded without Halay: only mpirun can tell whether that has
// left a program's own MPI waiting.
void RunningJob::release_supervisors() {
  const RankStates& ranks = monitor_.ranks();
  const bool is_ending = grace_.has_begun();
  const auto is_awaited = [&](const RankState& rank) {
    if (rank.is_done || (is_ending && !rank.is_connected)) return false;
    // The rest of a rank's output is worth any wait, unless the user has lost patience.
    return !grace_.is_long_over(now_) || (rank.has_ended && grace_.signal() == 0);
  };
  if (!released_at_ && std::ranges::none_of(ranks, is_awaited)) {
    released_at_ = now_;
    if (const auto order = monitor_.blame_for_timeline()) hub_.send_to_all(*order);
  }
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const bool leaves_early = !is_ending && ranks[rank].is_done && ranks[rank].has_skipped_init();
    if (released_at_ || leaves_early) hub_.close(rank);
  }
  if (!released_at_) return;
  const bool are_all_done = std::ranges::all_of(ranks, &RankState::is_done);
  // mpirun and srun have to tidy up. ssh has not, and may have lost its connection unawares.
  const bool tidies_up = spawner_.plan().has_mpi || spawner_.plan().method == Plan::Method::Slurm;
  Duration patience = are_all_done ? 2s : 500ms;
  if (!is_ending) patience = tidies_up ? 30s : 1s;
  if (now_ - *released_at_ >= patience) spawner_.end();
}

Outcome RunningJob::judge() {
  Outcome outcome{.bad_ending = bad_ending_};
  if (!timeline_.empty()) outcome.missing_timeline = monitor_.explain_timeline(timeline_);
  const std::optional<Failure> failure = monitor_.verdict();
  if (!failure || grace_.signal() != 0) return outcome;
  outcome.caller_names_failure = caller_ && caller_->knows_cause() && monitor_.blames_a_rank();
  std::string text = failure->what();
  if (!outcome.caller_names_failure && monitor_.has_failed_in_start()) {
    if (const auto shortage = spawner_.find_shortage(/*after_failure=*/true))
      text += " A likely cause: " + *shortage;
  }
  outcome.failure.emplace(failure->code, text);
  return outcome;
}

}  // namespace halay::launcher
