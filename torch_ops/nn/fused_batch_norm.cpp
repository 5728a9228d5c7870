// SyncBatchNorm on a GPU, with the fused kernels that ATen has only for CUDA.

#include <torch/csrc/autograd/custom_function.h>

#include "torch_ops/nn/sync_batch_norm.h"
#include "torch_ops/ops/core/error_translator.h"

namespace halay::detail {
namespace {

// What those kernels take.
at::Tensor in_dense_layout(const at::Tensor& tensor) {
  return tensor.contiguous(tensor.suggest_memory_format());
}

struct JointBatch {
  at::Tensor mean, inverse_std;
  at::Tensor counts;  // Of the ranks that have any values.
};

// A rank without values gives no row. The kernel would divide by its count, and the host could not
// leave the row out without a wait for the device.
at::Tensor own_rows(const at::Tensor& input, double eps) {
  const std::int64_t channels = input.size(1);
  const auto options = input.options().dtype(sum_type(input));
  if (input.numel() == 0) return at::empty({0, 2 * channels + 1}, options);
  const auto [mean, inverse_std] = at::batch_norm_stats(input, eps);
  return at::cat({mean, inverse_std, at::full({1}, input.numel() / channels, options)})
      .unsqueeze(0);
}

JointBatch merge_rows(const at::Tensor& input, const at::Tensor& rows,
                      const BatchNormState& layer) {
  const std::int64_t channels = input.size(1);
  const at::Tensor counts = rows.select(1, 2 * channels).contiguous();
  const auto merge = [&](const at::Tensor& mean, const at::Tensor& variance, double momentum) {
    return at::batch_norm_gather_stats_with_counts(input, rows.narrow(1, 0, channels),
                                                   rows.narrow(1, channels, channels), mean,
                                                   variance, momentum, layer.eps, counts);
  };
  JointBatch joint{.mean = {}, .inverse_std = {}, .counts = counts.to(at::kInt)};
  const bool tracks = layer.running_mean.defined();
  // A single row may stand for a single value, whose unbiased variance is 0/0.
  if (tracks && layer.momentum && rows.size(0) > 1 && layer.running_mean.dtype() == rows.dtype()) {
    layer.num_batches_tracked.add_(1);
    std::tie(joint.mean, joint.inverse_std) =
        merge(layer.running_mean, layer.running_var, *layer.momentum);
    return joint;
  }
  const at::Tensor mean = at::zeros({channels}, rows.options()), unbiased = at::zeros_like(mean);
  joint.mean = joint.inverse_std = mean;
  if (rows.size(0) > 0) std::tie(joint.mean, joint.inverse_std) = merge(mean, unbiased, 1);
  if (tracks) {
    const at::Tensor count = counts.sum();
    update_running_statistics(layer, count, mean, unbiased.masked_fill_(count < 2, 0));
  }
  return joint;
}

struct FusedNormalize : torch::autograd::Function<FusedNormalize> {
  using List = torch::autograd::variable_list;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const JointBatch& joint, double eps, const BatchNormOp& op) {
    context->save_for_backward({input, weight, joint.mean, joint.inverse_std, joint.counts});
    save_op(*context, op);
    if (input.numel() == 0) return at::empty_like(input);
    return at::batch_norm_elemt(input, weight, bias, joint.mean, joint.inverse_std, eps);
  }

  static List backward(torch::autograd::AutogradContext* context, const List& gradients) try {
    const BackwardSum sum_over_ranks(*context);
    const List saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &mean = saved[2];
    const at::Tensor &inverse_std = saved[3], &counts = saved[4];
    const bool reaches_input = context->needs_input_grad(0);
    if (input.numel() == 0) {
      if (reaches_input) sum_over_ranks(at::zeros({2, weight.numel()}, weight.options()));
      return {at::empty_like(input), at::zeros_like(weight), at::zeros_like(weight), {}, {}, {}};
    }
    const at::Tensor dy = in_dense_layout(gradients.front());
    const auto [sum, product, d_weight, d_bias] = at::batch_norm_backward_reduce(
        dy, input, mean, inverse_std, weight, reaches_input, /*weight_g=*/true, /*bias_g=*/true);
    at::Tensor dx;
    if (reaches_input) {
      const at::Tensor sums = sum_over_ranks(at::stack({sum, product}));
      dx = at::batch_norm_backward_elemt(dy, input, mean, inverse_std, weight, sums[0], sums[1],
                                         counts);
    }
    return {dx, d_weight, d_bias, {}, {}, {}};
  } catch (const Error& error) {
    translate_error(error);
    throw;
  }
};

}  // namespace

at::Tensor fused_batch_norm(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const BatchNormState& layer,
                            const BatchNormOp& op) {
  const at::Tensor dense = in_dense_layout(input);
  JointBatch joint;
  {
    const at::NoGradGuard no_grad;
    joint = merge_rows(dense, gather_rows(own_rows(dense, layer.eps), op), layer);
  }
  return FusedNormalize::apply(dense, weight, bias, joint, layer.eps, op);
}

}  // namespace halay::detail
