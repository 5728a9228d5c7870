#include "runtime/health/health_monitor.h"

#include <utility>

#include "runtime/core/log.h"
#include "runtime/health/signals.h"

namespace halay {
namespace {

// A longer gap between ticks means that the process was suspended, which is nobody's stall.
constexpr Duration kLongestTick = std::chrono::seconds(2);

// TCP doubles its pause with each packet that it sends in vain. So after a cut has healed, a
// connection stays silent for up to almost as long again: until 52 s for a cut of 26 to 30 s.
constexpr double kSilencePerCut = 1.9;

Watchdog::Limits limits_of(const Settings& settings) {
  if (settings.stall_check_disable) return {};
  return {std::chrono::ceil<Duration>(settings.stall_check_time),
          std::chrono::ceil<Duration>(settings.stall_shutdown_time),
          std::chrono::ceil<Duration>(kSilencePerCut * settings.lost_host_time)};
}

}  // namespace

HealthMonitor::HealthMonitor(const Membership& membership, Subject& subject)
    : subject_(subject),
      log_level_(membership.settings.log_level),
      limits_(limits_of(membership.settings)),
      watchdog_(membership.tree, membership.place.rank, limits_, [this] { return inspect(); }),
      inquiries_(count_inquiries()) {}

Duration HealthMonitor::awake_at(Clock::time_point time) const {
  return awake_ + std::min<Duration>(time - last_tick_, kLongestTick);
}

void HealthMonitor::look(Clock::time_point time) {
  awake_ = awake_at(time);
  last_tick_ = time;
  coarse_last_tick_ = coarse_now();
  const Workload workload = subject_.survey(awake_);
  if (!is_blocked(workload)) blocked_since_ = awake_;
  at_last_tick_ = workload;

  // Ranks that have finished send no heartbeats, while this one may still be moving data.
  if (workload.all_have_left) watchdog_.stop_watching_hosts();
  watchdog_.tick(awake_, {workload.oldest, expiry_of(workload), !workload.patient_call.empty()},
                 findings_);
  watchdog_.look_for_deadlock(awake_ - blocked_since_, findings_);
  if (const unsigned count = count_inquiries(); std::exchange(inquiries_, count) != count) {
    watchdog_.inquire(findings_);
  }
}

// A caller waits, and no op has come, run or ended since the last tick.
bool HealthMonitor::is_blocked(const Workload& workload) const {
  if (workload.admitted != at_last_tick_.admitted) return false;
  if (workload.unfinished != at_last_tick_.unfinished || workload.is_moving_data) return false;
  return !workload.patient_call.empty() || workload.is_awaited;
}

Expiry HealthMonitor::expiry_of(const Workload& workload) const {
  if (workload.has_timed_out) return Expiry::OfOp;
  const bool is_over =
      limits_.timeout.count() > 0 && workload.oldest_without_timeout >= limits_.timeout;
  return is_over ? Expiry::OfSettings : Expiry::None;
}

RankState HealthMonitor::inspect() const {
  const Workload workload = subject_.survey(awake_);
  RankState state;
  state.patient_call = workload.patient_call;
  state.expiry = expiry_of(workload);
  state.is_waiting = workload.is_awaited;
  if (is_blocked(workload)) state.blocked = awake_ - blocked_since_;
  subject_.describe(state, awake_);
  return state;
}

std::optional<Error> HealthMonitor::take_findings() {
  Watchdog::Output found = std::exchange(findings_, {});
  findings_.messages = std::move(found.messages);
  for (const std::string& warning : found.warnings) log(log_level_, LogLevel::Warning, warning);
  if (found.answer) {
    log(log_level_, LogLevel::Error, concat(*found.answer, kNewLine, history_.describe(awake_)));
  }
  // The application may not call again for a long time.
  if (found.lost) log(log_level_, LogLevel::Error, found.lost->reason());
  return found.failure;
}

// One rank that cannot be reached must not keep the news from the others.
void HealthMonitor::send_messages() {
  std::exception_ptr first_error;
  for (const Message& message : std::exchange(findings_.messages, {})) {
    try {
      subject_.send_health_message(message.to, message.bytes);
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace halay
