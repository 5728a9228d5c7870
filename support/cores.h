#pragma once

#include <sys/types.h>

#include <vector>

namespace halay {

/// The hardware threads of one core.
using Core = std::vector<int>;

/// The hardware threads that process `pid` (0 for this one) may run on.
std::vector<int> allowed_cpus(pid_t pid);

/// The cores that process `pid` (0 for this one) may run on, those of a socket next to each other.
std::vector<Core> allowed_cores(pid_t pid);

/// Confines this process to `cores`, or throws std::system_error.
void bind_to(const std::vector<Core>& cores);

}  // namespace halay
