#include "torch_ops/nn/sync_batch_norm.h"

#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "torch_ops/ops/core/error_translator.h"
#include "torch_ops/ops/core/launch.h"

namespace halay {
namespace {

using detail::BatchNormOp;
using detail::sum_type;
using torch::autograd::variable_list;

struct SavedOp : torch::CustomClassHolder {
  explicit SavedOp(const BatchNormOp& op)
      : runtime(op.runtime),
        name(op.options.name + ".backward"),
        set_id(op.options.process_set.id()) {}

  std::function<Runtime&()> runtime;
  std::string name;
  int set_id;
};

// Of the joint batch, in float64.
struct Statistics {
  at::Tensor count, mean, variance;
};

// Means and variances are merged, since sums of squares would cancel where a mean is large.
Statistics gather_statistics(const at::Tensor& input, const BatchNormOp& op) {
  const std::int64_t channels = input.size(1), count = input.numel() / channels;
  at::Tensor mean = at::zeros({channels}, input.options().dtype(sum_type(input)));
  at::Tensor variance = at::zeros_like(mean);
  // Running statistics are passed only to choose the type of the results.
  if (count > 0) std::tie(mean, variance) = at::batch_norm_update_stats(input, mean, variance, 0);
  const at::Tensor own = at::stack({at::full({channels}, count, mean.options().dtype(at::kDouble)),
                                    mean.to(at::kDouble), variance.to(at::kDouble)});
  const std::vector<at::Tensor> all = detail::gather_rows(own.unsqueeze(0), op).unbind(1);
  const at::Tensor total = all[0].sum(0), shares = all[0] / total.clamp_min(1);
  const at::Tensor joint_mean = (all[1] * shares).sum(0);
  return {total, joint_mean, ((all[2] + (all[1] - joint_mean).square()) * shares).sum(0)};
}

struct Normalize : torch::autograd::Function<Normalize> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const Statistics& joint, double eps, const BatchNormOp& op) {
    const at::ScalarType type = weight.scalar_type();
    const at::Tensor mean = joint.mean.to(type);
    context->save_for_backward({input, weight, mean, (joint.variance + eps).rsqrt().to(type),
                                joint.count.clamp_min(1).to(type)});
    detail::save_op(*context, op);
    return at::batch_norm(input, weight, bias, mean, joint.variance.to(type), /*training=*/false, 0,
                          eps, /*cudnn_enabled=*/false);
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) try {
    const detail::BackwardSum sum_over_ranks(*context);
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &mean = saved[2];
    const at::Tensor &inverse_std = saved[3], &count = saved[4];
    std::vector<std::int64_t> others(input.dim() - 1), shape(input.dim(), 1);
    std::iota(others.begin() + 1, others.end(), 2);
    shape[1] = -1;

    const at::Tensor dy = gradients.front().to(weight.scalar_type());
    at::Tensor centered = input - mean.view(shape);
    const at::Tensor d_bias = dy.sum(others), d_weight = (dy * centered).sum(others) * inverse_std;
    at::Tensor dx;
    if (context->needs_input_grad(0)) {
      const at::Tensor means = sum_over_ranks(at::stack({d_bias, d_weight})) / count;
      const at::Tensor scale = weight * inverse_std;
      dx = centered.mul_((-means[1] * inverse_std * scale).view(shape))
               .sub_((means[0] * scale).view(shape))
               .addcmul_(dy, scale.view(shape))
               .to(input.scalar_type());
    }
    return {dx, d_weight, d_bias, {}, {}, {}};
  } catch (const Error& error) {
    detail::translate_error(error);
    throw;
  }
};

}  // namespace

at::Tensor detail::gather_rows(const at::Tensor& own, const BatchNormOp& op) {
  return run_op(op.runtime(), Call(op.options), own, /*in_place=*/false);
}

void detail::save_op(torch::autograd::AutogradContext& context, const BatchNormOp& op) {
  context.saved_data["op"] = c10::IValue::make_capsule(c10::make_intrusive<SavedOp>(op));
}

detail::BackwardSum::BackwardSum(torch::autograd::AutogradContext& context) {
  if (at::GradMode::is_enabled()) {
    throw Error(ErrorCode::InvalidUsage, "SyncBatchNorm has no second derivative");
  }
  const auto capsule = context.saved_data["op"].toCapsule();
  const auto& saved = static_cast<const SavedOp&>(*capsule);
  runtime_ = &saved.runtime();
  options_.name = saved.name;
  options_.process_set = runtime_->process_set(saved.set_id);
}

at::Tensor detail::BackwardSum::operator()(const at::Tensor& tensor) const {
  return run_op(*runtime_, Call(Collective::Allreduce, options_), tensor, /*in_place=*/true);
}

void detail::update_running_statistics(const BatchNormState& layer, const at::Tensor& count,
                                       const at::Tensor& mean,
                                       const at::Tensor& unbiased_variance) {
  layer.num_batches_tracked.add_(1);
  at::Tensor rate = (count > 0).to(mean.dtype());
  rate = layer.momentum ? rate * *layer.momentum : rate / layer.num_batches_tracked;
  layer.running_mean.copy_(layer.running_mean + (mean - layer.running_mean) * rate);
  layer.running_var.copy_(layer.running_var + (unbiased_variance - layer.running_var) * rate);
}

at::Tensor detail::sync_batch_norm(const at::Tensor& input, const BatchNormState& layer,
                                   const BatchNormOp& op) {
  // A tensor that cannot be sent is refused before the running statistics change.
  Call call(op.options);
  for (const at::Tensor& tensor : {input, layer.weight, layer.bias}) {
    if (tensor.defined() && !tensor.key_set().has(c10::DispatchKey::Python)) describe(tensor, call);
  }
  const auto or_else = [&](const at::Tensor& given, double value) {
    return given.defined()
               ? given.to(sum_type(input))
               : at::full({input.size(1)}, value, input.options().dtype(sum_type(input)));
  };
  const at::Tensor weight = or_else(layer.weight, 1), bias = or_else(layer.bias, 0);
  if (input.is_cuda()) return fused_batch_norm(input, weight, bias, layer, op);

  Statistics joint;
  {
    const at::NoGradGuard no_grad;
    joint = gather_statistics(input, op);
    if (layer.running_mean.defined()) {
      update_running_statistics(layer, joint.count, joint.mean,
                                joint.variance * joint.count / (joint.count - 1).clamp_min(1));
    }
  }
  return Normalize::apply(input, weight, bias, joint, layer.eps, op);
}

}  // namespace halay
