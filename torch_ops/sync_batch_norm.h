#pragma once

#include <halay/torch/collectives.h>

namespace halay::detail {

/// What a batch norm layer holds. Tensors that it lacks are undefined.
struct BatchNormState {
  at::Tensor weight, bias, running_mean, running_var, num_batches_tracked;
  std::optional<double> momentum;
  double eps;
};

/// Normalizes by the statistics of the joint batch, and updates the running ones.
at::Tensor sync_batch_norm(const at::Tensor& input, const BatchNormState& layer,
                           const AllgatherOptions& op);

}  // namespace halay::detail
