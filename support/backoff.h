#pragma once

#include <algorithm>

#include "support/clock.h"

namespace halay {

/// How long to sleep before looking again, after `waited` without progress. A sleep adds at most an
/// eighth to the wait, and a long wait costs a thousand wake-ups a second.
inline Duration polling_interval(Duration waited) {
  return std::clamp<Duration>(waited / 8, std::chrono::microseconds(10),
                              std::chrono::milliseconds(1));
}

/// Tells the core that this is a spin loop.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace halay
