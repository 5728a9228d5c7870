#pragma once

#include <halay/settings.h>

#include <algorithm>
#include <functional>
#include <string>

#include "support/clock.h"

namespace halay {

/// How long a start may wait under `settings`: a year if they set no limit.
std::chrono::milliseconds start_limit(const Settings& settings);

/// The waits of one start outside MPI, which share a limit.
class StartWait {
 public:
  /// `settings` say when to warn. `check` runs again and again in a wait, and may throw to end it.
  StartWait(int rank, std::chrono::milliseconds limit, const Settings& settings,
            std::function<void()> check = nullptr);

  /// Calls `is_done` until it is true. Warns at the stall time and throws Timeout at the limit,
  /// both with whom `awaited` names. Also throws what the interruption check throws. Between the
  /// calls it sleeps, or has `sleep` do so.
  void until(const std::function<bool()>& is_done, const std::function<std::string()>& awaited,
             const std::function<void(Duration)>& sleep = nullptr);

  /// Lowers the limit, if more than `rest` is left of it.
  void leave_at_most(Duration rest) { limit_ = std::min<Seconds>(limit_, waited_ + rest); }

 private:
  using Seconds = std::chrono::duration<double>;

  int rank_;
  Seconds limit_;
  Seconds between_warnings_;  // 0 for none.
  LogLevel log_level_;
  std::function<void()> check_;
  Seconds waited_{0}, last_warning_{0};
};

}  // namespace halay
