#pragma once

#include <torch/optim/optimizer.h>

#include <atomic>
#include <memory>

namespace halay::detail {

/// Whether the last DistributedOptimizer that was made for an optimizer uses Adasum, so that each
/// rank has a state of its own in it.
using AdasumMark = std::shared_ptr<std::atomic<bool>>;

/// All who hold the mark of one optimizer share it. So an elastic State still knows it after a
/// failure has destroyed the DistributedOptimizer.
AdasumMark adasum_mark_of(const torch::optim::Optimizer& optimizer);

}  // namespace halay::detail
