#pragma once

#include <halay/torch/collectives.h>

namespace torch::autograd {
struct AutogradContext;
}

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

// The rest is shared by the CPU's and the GPU's way.

/// For a GPU. `weight` and `bias` are defined, and of the sum_type().
at::Tensor fused_batch_norm(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const BatchNormState& layer,
                            const AllgatherOptions& op);

inline at::ScalarType sum_type(const at::Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// `count` is that of the joint batch's values in a channel. If it is zero, they stay as they are.
void update_running_statistics(const BatchNormState& layer, const at::Tensor& count,
                               const at::Tensor& mean, const at::Tensor& unbiased_variance);

void remember_op(torch::autograd::AutogradContext& context, const AllgatherOptions& op);

/// The sum that backward runs. Throws InvalidUsage if a second derivative is being recorded.
AllreduceOptions backward_op(torch::autograd::AutogradContext& context);

}  // namespace halay::detail
