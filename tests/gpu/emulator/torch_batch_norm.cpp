// The kernels of batch norm that LibTorch has only for CUDA, in terms of other ops.

#include <ATen/ATen.h>
#include <torch/library.h>

#include <numeric>

#include "tests/gpu/emulator/machine.h"

namespace halay::emulator {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

at::ScalarType enter_kernel(const char* name, const Tensor& input) {
  attempt(name);
  TORCH_CHECK(input.numel() > 0, name, " cannot take an empty input");
  TORCH_CHECK(input.is_contiguous(input.suggest_memory_format()), name, " needs a dense input");
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

std::vector<std::int64_t> all_but_channels(const Tensor& input) {
  std::vector<std::int64_t> dimensions(input.dim() - 1);
  std::iota(dimensions.begin() + 1, dimensions.end(), 2);
  return dimensions;
}

Tensor by_channel(const Tensor& values, const Tensor& input) {
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.reshape(shape);
}

std::tuple<Tensor, Tensor> stats(const Tensor& input, double eps) {
  const Tensor x = input.to(enter_kernel("batch_norm_stats", input));
  const auto [variance, mean] = at::var_mean(x, all_but_channels(x), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

// The real one takes the type of the counts from the running mean, and divides by the count so far.
std::tuple<Tensor, Tensor> gather_stats(const Tensor& /*input*/, const Tensor& means,
                                        const Tensor& inverse_stds, Optional running_mean,
                                        Optional running_var, double momentum, double eps,
                                        const Tensor& counts) {
  attempt("batch_norm_gather_stats_with_counts");
  TORCH_CHECK(counts.dtype() == running_mean.value().dtype() && counts.dtype() == means.dtype());
  TORCH_CHECK(counts.dim() == 1 && counts.min().item<double>() > 0, "a count is zero");
  const Tensor total = counts.sum(), shares = (counts / total).unsqueeze(1);
  const Tensor mean = (means * shares).sum(0);
  const Tensor variance = ((inverse_stds.pow(-2) - eps + (means - mean).square()) * shares).sum(0);
  running_mean->copy_(*running_mean * (1 - momentum) + mean * momentum);
  running_var->copy_(*running_var * (1 - momentum) + variance * total / (total - 1) * momentum);
  return {mean, (variance + eps).rsqrt()};
}

Tensor normalize(const Tensor& input, Optional weight, Optional bias, const Tensor& mean,
                 const Tensor& inverse_std, double /*eps*/) {
  const Tensor x = input.to(enter_kernel("batch_norm_elemt", input));
  const Tensor scale = by_channel(weight.value() * inverse_std, x);
  return ((x - by_channel(mean, x)) * scale + by_channel(bias.value(), x)).to(input.dtype());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> backward_reduce(const Tensor& gradient,
                                                           const Tensor& input, const Tensor& mean,
                                                           const Tensor& inverse_std,
                                                           Optional /*weight*/, bool /*of_input*/,
                                                           bool /*of_weight*/, bool /*of_bias*/) {
  TORCH_CHECK(gradient.dtype() == input.dtype());
  const Tensor dy = gradient.to(enter_kernel("batch_norm_backward_reduce", gradient));
  const Tensor sum = dy.sum(all_but_channels(dy));
  const Tensor product = (dy * (input - by_channel(mean, dy))).sum(all_but_channels(dy));
  return {sum, product, product * inverse_std, sum.clone()};
}

Tensor backward(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                const Tensor& inverse_std, Optional weight, const Tensor& sum,
                const Tensor& product, const Tensor& counts) {
  TORCH_CHECK(counts.scalar_type() == at::kInt && counts.is_contiguous());
  const Tensor dy = gradient.to(enter_kernel("batch_norm_backward_elemt", gradient));
  const Tensor total = counts.sum();
  const Tensor slope = by_channel(inverse_std.square() * product / total, dy);
  const Tensor centered = dy - by_channel(sum / total, dy) - (input - by_channel(mean, dy)) * slope;
  return (centered * by_channel(weight.value() * inverse_std, dy)).to(input.dtype());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("batch_norm_stats", stats);
  m.impl("batch_norm_gather_stats_with_counts", gather_stats);
  m.impl("batch_norm_elemt", normalize);
  m.impl("batch_norm_backward_reduce", backward_reduce);
  m.impl("batch_norm_backward_elemt", backward);
}

}  // namespace halay::emulator
