// What the Pipeline does by the clock: it feeds the watchdog, and acts on what that finds.

#include <cstdlib>

#include "runtime/core/log.h"
#include "runtime/engine/pipeline.h"
#include "runtime/health/signals.h"
#include "runtime/ipc/segment.h"

namespace halay {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 50ms;
// A longer gap between ticks means that the process was suspended, which is nobody's stall.
constexpr Duration kLongestTick = 2s;

}  // namespace

Duration Pipeline::watchdog_clock(Clock::time_point now) const {
  return awake_ + std::min<Duration>(now - last_tick_, kLongestTick);
}

void Pipeline::tick(Clock::time_point now) {
  awake_ = watchdog_clock(now);
  last_tick_ = now;
  Duration oldest = 0s;
  for (Operation* operation : unfinished_) {
    const bool may_wait = operation == join_ || (operation->speculative && !operation->running);
    if (may_wait) operation->taken = awake_;
    oldest = std::max(oldest, awake_ - operation->taken);
  }
  if (!is_blocked()) blocked_since_ = awake_;
  ops_at_tick_ = {admitted_, unfinished_.size()};

  // Ranks that have finished send no heartbeats, while this one may still be moving data.
  if (negotiator_.finished()) watchdog_.stop_watching_hosts();
  watchdog_.tick(awake_, oldest, !patient_call().empty(), alerts_);
  watchdog_.look_for_deadlock(awake_ - blocked_since_, alerts_);
  if (const unsigned count = count_inquiries(); std::exchange(inquiries_, count) != count) {
    watchdog_.inquire(alerts_);
  }
  courier_.tick();
  if (world_.size() > 1) unlink_openmp_marker();  // OpenMP starts at its first use.
}

// A caller waits, and no op has come, run or ended since the last tick.
bool Pipeline::is_blocked() const {
  if (ops_at_tick_ != std::pair(admitted_, unfinished_.size())) return false;
  if (std::ranges::any_of(unfinished_, &Operation::running)) return false;
  return !patient_call().empty() || std::ranges::any_of(unfinished_, &Operation::awaited);
}

void Pipeline::keep_watch(Results& results) {
  if (const Clock::time_point now = Clock::now(); now - last_tick_ >= kTick) tick(now);
  if (alerts_.empty()) return;

  const Watchdog::Output alerts = std::exchange(alerts_, {});
  const LogLevel level = membership_.settings.log_level;
  for (const std::string& warning : alerts.warnings) log(level, LogLevel::Warning, warning);
  if (alerts.answer) {
    log(level, LogLevel::Error, concat(*alerts.answer, kNewLine, history_.describe(awake_)));
  }
  if (alerts.lost) {
    // The application may not call again for a long time, and MPI_Abort needs the lost host.
    log(level, LogLevel::Error, alerts.lost->reason());
    abandon();
    std::_Exit(EXIT_FAILURE);
  }
  if (alerts.failure) fail(*alerts.failure, results);
  for (const Message& message : alerts.messages) {
    mailbox_.send(message.to, mpi::Channel::Watchdog, message.bytes);
  }
}

std::string_view Pipeline::patient_call() const {
  if (join_ != nullptr) return "join()";
  return leaving_ && !negotiator_.finished() ? "shutdown()" : "";
}

RankState Pipeline::inspect() const {
  RankState state;
  state.patient_call = patient_call();
  state.last_submitted = last_submitted_;
  state.is_waiting = std::ranges::any_of(unfinished_, &Operation::awaited);
  if (is_blocked()) state.blocked = awake_ - blocked_since_;
  state.awaited_in.clear();
  for (const auto& fabric : fabrics_) {
    if (join_ == nullptr) state.awaited_in.push_back(fabric->team().id);
  }
  Operations oldest_first = unfinished_;
  std::erase(oldest_first, join_);
  std::ranges::sort(oldest_first, {}, &Operation::number);
  for (const Operation* op : oldest_first) {
    state.add(op->key, op->signature.collective, std::max<Duration>(awake_ - op->taken, 0s),
              op->running);
  }
  return state;
}

}  // namespace halay
