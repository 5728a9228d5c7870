#pragma once

#include "runtime/core/membership.h"
#include "runtime/health/history.h"
#include "runtime/health/watchdog.h"
#include "support/coarse_clock.h"

namespace halay {

/// What a rank is doing, as far as a stall depends on it.
struct Workload {
  Duration oldest{0};                  ///< The age of the oldest op that should have finished.
  Duration oldest_without_timeout{0};  ///< Of those that the settings limit.
  bool has_timed_out = false;          ///< One of the others has passed its own limit.
  std::uint64_t admitted = 0;
  std::size_t unfinished = 0;
  bool is_moving_data = false;
  bool is_awaited = false;        ///< A thread is blocked on an op.
  std::string_view patient_call;  ///< The join or shutdown that it is in, if any.
  bool all_have_left = false;
};

/// Gives the Watchdog its clock and its messages, and logs what it finds. Only the engine's driver
/// calls it.
class HealthMonitor {
 public:
  /// The rank that is watched. Times are those of HealthMonitor::now().
  class Subject {
   public:
    virtual Workload survey(Duration now) = 0;
    /// Fills in what the Workload does not tell: the ops, and the sets that wait for this rank.
    virtual void describe(RankState& state, Duration now) const = 0;
    virtual void send_health_message(int to, std::string_view bytes) = 0;

   protected:
    ~Subject() = default;
  };

  /// Both must outlive it.
  HealthMonitor(const Membership& membership, Subject& subject);

  /// The time since the start, less any time in which this process was suspended.
  Duration now() const { return awake_at(Clock::now()); }

  /// Cheaper than now(), and up to kCoarseLag later.
  Duration soon() const { return awake_at(last_tick_ + since_tick() + kCoarseLag); }

  /// Looks at the rank, if it is time to. False if it is not.
  bool tick() {
    if (since_tick() < kTick) return false;
    look(Clock::now());
    return true;
  }

  void receive(int from, std::string_view bytes) { watchdog_.receive(from, bytes, findings_); }
  void remember(const Round& round) { history_.add(round, awake_); }

  bool has_findings() const { return !findings_.empty(); }

  /// Logs what has been found, and returns the error with which every op must fail, if any.
  std::optional<Error> take_findings();

  /// Sends what the findings have to tell other ranks.
  void send_messages();

  /// Tells the other ranks that this one cannot go on.
  void share_failure(const Error& error) { watchdog_.share_failure(error, findings_); }

  /// The application knows of the failure, so this rank is not the one that hangs.
  void acknowledge_failure() { watchdog_.acknowledge_failure(findings_); }
  bool all_know_of_failure() const { return watchdog_.all_know_of_failure(); }
  bool has_lost_a_host() const { return watchdog_.has_lost_a_host(); }

 private:
  static constexpr Duration kTick = std::chrono::milliseconds(50);

  Duration since_tick() const { return coarse_now() - coarse_last_tick_; }
  Duration awake_at(Clock::time_point time) const;
  void look(Clock::time_point time);
  bool is_blocked(const Workload& workload) const;
  Expiry expiry_of(const Workload& workload) const;
  RankState inspect() const;

  Subject& subject_;
  LogLevel log_level_;
  Watchdog::Limits limits_;
  Watchdog watchdog_;
  Watchdog::Output findings_;
  History history_;

  Clock::time_point last_tick_ = Clock::now(), coarse_last_tick_ = coarse_now();
  Duration awake_{0};  // now() at that tick.
  Workload at_last_tick_;
  Duration blocked_since_{0};
  unsigned inquiries_;
};

}  // namespace halay
