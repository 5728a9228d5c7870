#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "support/clock.h"

namespace halay::launcher {

/// The longest wait of halayrun's main loop.
inline constexpr Duration kTick = std::chrono::milliseconds(50);

/// The job's time skips the spans in which this process was stopped, and could hear nothing.
class JobClock {
 public:
  /// Call after each wait. Returns the time since the start.
  Duration advance() {
    const Clock::time_point time = Clock::now();
    now_ += std::min<Duration>(time - std::exchange(last_step_, time), 10 * kTick);
    return now_;
  }

 private:
  Duration now_{0};
  Clock::time_point last_step_ = Clock::now();
};

}  // namespace halay::launcher
