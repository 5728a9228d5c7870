#pragma once

#include "runtime/common/cores.h"

namespace halay::launcher {

/// A rank's part of `cores`: a run of them, at most one longer than another rank's. Empty if there
/// are more ranks than cores, which the kernel balances better than any fixed choice.
std::vector<Core> share_of(const std::vector<Core>& cores, int local_rank, int local_size);

}  // namespace halay::launcher
