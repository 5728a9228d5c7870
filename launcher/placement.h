#pragma once

#include <sys/types.h>

#include <vector>

namespace halay::launcher {

/// The hardware threads of one core.
using Core = std::vector<int>;

/// The cores that process `pid` (0 for this one) may run on, those of a socket next to each other.
std::vector<Core> allowed_cores(pid_t pid);

/// A rank's part of `cores`: a run of them, at most one longer than another rank's. Empty if there
/// are more ranks than cores, which the kernel balances better than any fixed choice.
std::vector<Core> share_of(const std::vector<Core>& cores, int local_rank, int local_size);

/// Confines this process to `cores`, or throws std::system_error.
void bind_to(const std::vector<Core>& cores);

}  // namespace halay::launcher
