#pragma once

#include <halay/torch/replicas.h>

#include "torch_ops/optimizer/shard/optimizer_state.h"

namespace halay::detail {

/// The state of one of LibTorch's optimizers, which must outlive the result. Null unless it is
/// exactly SGD, Adam, AdamW, RMSprop or Adagrad, since nothing is known of another's step().
std::unique_ptr<OptimizerState> state_of_libtorch(torch::optim::Optimizer& optimizer);

/// Whether any of its state is only this rank's share.
bool has_shares(const torch::optim::Optimizer& optimizer);

/// Replaces each share by the whole. Only this rank calls it.
void make_whole(torch::optim::Optimizer& optimizer);

}  // namespace halay::detail
