#include "torch_ops/nn/sync_batch_norm.h"

#include <halay/torch/sync_batch_norm.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "support/text.h"
#include "torch_ops/ops/custom/dispatch.h"

namespace halay {
namespace {

using detail::sum_type;
using torch::autograd::variable_list;

// Of the joint batch, in float64.
struct Statistics {
  at::Tensor count, mean, variance;
};

// Means and variances are merged, since sums of squares would cancel where a mean is large.
Statistics gather_statistics(const at::Tensor& input, const AllgatherOptions& options) {
  const std::int64_t channels = input.size(1), count = input.numel() / channels;
  at::Tensor mean = at::zeros({channels}, input.options().dtype(sum_type(input)));
  at::Tensor variance = at::zeros_like(mean);
  // Running statistics are passed only to choose the type of the results.
  if (count > 0) std::tie(mean, variance) = at::batch_norm_update_stats(input, mean, variance, 0);
  const at::Tensor own = at::stack({at::full({channels}, count, mean.options().dtype(at::kDouble)),
                                    mean.to(at::kDouble), variance.to(at::kDouble)});
  const std::vector<at::Tensor> all = allgather(own.unsqueeze(0), options).unbind(1);
  const at::Tensor total = all[0].sum(0), shares = all[0] / total.clamp_min(1);
  const at::Tensor joint_mean = (all[1] * shares).sum(0);
  return {total, joint_mean, ((all[2] + (all[1] - joint_mean).square()) * shares).sum(0)};
}

struct Normalize : torch::autograd::Function<Normalize> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const Statistics& joint, double eps, const AllgatherOptions& options) {
    const at::ScalarType type = weight.scalar_type();
    const at::Tensor mean = joint.mean.to(type);
    context->save_for_backward({input, weight, mean, (joint.variance + eps).rsqrt().to(type),
                                joint.count.clamp_min(1).to(type)});
    detail::remember_op(*context, options);
    return at::batch_norm(input, weight, bias, mean, joint.variance.to(type), /*training=*/false, 0,
                          eps, /*cudnn_enabled=*/false);
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& gradients) try {
    const AllreduceOptions op = detail::backward_op(*context);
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
      const at::Tensor means = allreduce_(at::stack({d_bias, d_weight}), op) / count;
      const at::Tensor scale = weight * inverse_std;
      dx = centered.mul_((-means[1] * inverse_std * scale).view(shape))
               .sub_((means[0] * scale).view(shape))
               .addcmul_(dy, scale.view(shape))
               .to(input.scalar_type());
    }
    return {dx, d_weight, d_bias, {}, {}, {}};
  } catch (const Error& error) {
    dispatch::translate(error);
    throw;
  }
};

}  // namespace

void detail::remember_op(torch::autograd::AutogradContext& context, const AllgatherOptions& op) {
  context.saved_data["name"] = op.name + ".backward";
  context.saved_data["set"] = op.process_set.id();
}

AllreduceOptions detail::backward_op(torch::autograd::AutogradContext& context) {
  if (at::GradMode::is_enabled()) {
    throw Error(ErrorCode::InvalidUsage, "SyncBatchNorm has no second derivative");
  }
  return {.name = context.saved_data["name"].toStringRef(),
          .op = Sum,
          .process_set = dispatch::to_process_set(context.saved_data["set"].toInt())};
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
                                   const AllgatherOptions& op) {
  // Before the running statistics change.
  Call call(op);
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

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options,
                                     SyncBatchNormOptions sync)
    : BatchNormImplBase(options), sync_(std::move(sync)) {
  if (sync_.name.empty()) sync_.name = "sync_batch_norm";
}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features()) return;
  throw Error(ErrorCode::InvalidArgument,
              concat("SyncBatchNorm needs an input of shape [N, ", options.num_features(),
                     ", ...], and got ", format_shape(input.sizes())));
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const bool tracks = options.track_running_stats();
  const ProcessSet& set = sync_.process_set;
  if ((!is_training() && tracks) || !set.included() || set.size() == 1) {
    return BatchNormImplBase::forward(input);
  }
  _check_input_dim(input);
  return detail::sync_batch_norm(input,
                                 {weight, bias, running_mean, running_var, num_batches_tracked,
                                  options.momentum(), options.eps()},
                                 {sync_.name, set});
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  std::ostringstream plain;
  BatchNormImplBase::pretty_print(plain);
  stream << "halay::SyncBatchNorm" << plain.view().substr(plain.view().find('('));
}

}  // namespace halay
