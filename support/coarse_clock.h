#pragma once

#include <ctime>

#include "support/clock.h"

namespace halay {

/// How far coarse_now() may be behind: two of the kernel's ticks, at their slowest.
inline constexpr Duration kCoarseLag = std::chrono::milliseconds(20);

/// A steady time as of the kernel's last tick, for a fifth of the cost of Clock::now(). Compare it
/// only with itself.
inline Clock::time_point coarse_now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return Clock::time_point(std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec));
}

}  // namespace halay
