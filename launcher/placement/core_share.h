#pragma once

#include "launcher/placement/machine.h"
#include "support/cores.h"

namespace halay::launcher {

/// A rank's part of `cores`, at most one larger than another rank's. Empty if there are more ranks
/// than cores, which the kernel balances better than any fixed choice. If `gpus` has one for each
/// rank, a rank gets the cores next to its own as far as they go round; otherwise it gets a run.
std::vector<Core> share_of(const std::vector<Core>& cores, int local_rank, int local_size,
                           const std::vector<Gpu>& gpus = {});

}  // namespace halay::launcher
