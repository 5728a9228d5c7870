#pragma once

#include <chrono>

namespace halay {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::nanoseconds;

}  // namespace halay
