#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace halay {

/// The hardware threads of one core.
using Core = std::vector<int>;

/// The hardware threads that process `pid` (0 for this one) may run on.
std::vector<int> allowed_cpus(pid_t pid);

/// The cores that have these hardware threads, in the order of their sockets and memory nodes.
/// `root` stands for "/".
std::vector<Core> cores_of(const std::vector<int>& cpus, const std::string& root = "");

/// The cores that process `pid` (0 for this one) may run on, in that order.
inline std::vector<Core> allowed_cores(pid_t pid) {
  return cores_of(allowed_cpus(pid));
}

/// Confines this process to `cores`, or throws std::system_error.
void bind_to(const std::vector<Core>& cores);

}  // namespace halay
