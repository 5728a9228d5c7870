#pragma once

// The state of PowerSGD beside one of LibTorch's optimizers, which has no place for it.

#include <torch/optim/optimizer.h>

#include "torch_ops/optimizer/low_rank/low_rank_state.h"

namespace halay::detail {

/// The state of the last DistributedOptimizer that was made for an optimizer, while that lives.
/// Null unless it uses PowerSGD.
std::shared_ptr<LowRankState> low_rank_state_of(const torch::optim::Optimizer& optimizer);
void set_low_rank_state(const torch::optim::Optimizer& optimizer,
                        const std::shared_ptr<LowRankState>& state);

/// Under a key that a plain optimizer ignores. Without that key, loading starts the state anew.
void save_low_rank(const LowRankState& state, const torch::optim::Optimizer& optimizer,
                   torch::serialize::OutputArchive& archive);
void load_low_rank(LowRankState& state, torch::serialize::InputArchive& archive);

/// While it lives, those two do nothing on its thread. A broadcast has a cheaper way.
class WithoutLowRank {
 public:
  WithoutLowRank();
  WithoutLowRank(const WithoutLowRank&) = delete;
  WithoutLowRank& operator=(const WithoutLowRank&) = delete;
  ~WithoutLowRank();
};

}  // namespace halay::detail
