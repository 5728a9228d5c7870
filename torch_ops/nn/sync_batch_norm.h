#pragma once

#include <halay/torch/collectives.h>

#include <functional>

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

/// Where a layer's collectives run.
struct BatchNormOp {
  /// Called once in forward and once in backward, since a graph may outlive the runtime that its
  /// forward used, as across shutdown() and init().
  std::function<Runtime&()> runtime;
  AllgatherOptions options;
};

/// Normalizes by the statistics of the joint batch, and updates the running ones.
at::Tensor sync_batch_norm(const at::Tensor& input, const BatchNormState& layer,
                           const BatchNormOp& op);

// The rest is shared by the implementations for CPUs and GPUs.

/// For a GPU. `weight` and `bias` are defined, and of the sum_type().
at::Tensor fused_batch_norm(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const BatchNormState& layer,
                            const BatchNormOp& op);

inline at::ScalarType sum_type(const at::Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// `count` is that of the joint batch's values in a channel. If it is zero, they stay as they are.
void update_running_statistics(const BatchNormState& layer, const at::Tensor& count,
                               const at::Tensor& mean, const at::Tensor& unbiased_variance);

/// The rows of all members.
at::Tensor gather_rows(const at::Tensor& own, const BatchNormOp& op);

void save_op(torch::autograd::AutogradContext& context, const BatchNormOp& op);

/// Backward's sum over the members of the op that save_op() was given.
class BackwardSum {
 public:
  /// Throws InvalidUsage if a second derivative is being recorded.
  explicit BackwardSum(torch::autograd::AutogradContext& context);

  /// Works in place, and returns the tensor.
  at::Tensor operator()(const at::Tensor& tensor) const;

 private:
  Runtime* runtime_;
  AllreduceOptions options_{.op = Sum};
};

}  // namespace halay::detail
