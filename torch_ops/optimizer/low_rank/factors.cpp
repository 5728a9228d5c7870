#include "torch_ops/optimizer/low_rank/factors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/randn.h>

#include <cmath>
#include <limits>

namespace halay::detail {

at::Tensor random_columns(std::int64_t length, std::int64_t count,
                          const at::TensorOptions& options) {
  const at::Generator generator = at::detail::createCPUGenerator(length);
  const at::Tensor values =
      at::randn({length, count}, generator, at::device(at::kCPU).dtype(at::kDouble));
  return values.div_(std::sqrt(length)).to(options);
}

// Cholesky QR, which takes a few kernels for the whole stack, whatever the rank.
at::Tensor orthonormalizer(const at::Tensor& columns, double cutoff) {
  // The squares of a float64's values may be out of its range.
  const at::Tensor peak = columns.abs().amax({1, 2}, /*keepdim=*/true).clamp_min_(1e-150);
  const at::Tensor scaled = columns / peak;
  const at::Tensor gram = scaled.mT().bmm(scaled);
  const at::Tensor diagonal = gram.diagonal(0, 1, 2);
  const at::Tensor damping = diagonal.sum(1, /*keepdim=*/true).mul_(cutoff * cutoff);
  diagonal.add_(damping.add_(std::numeric_limits<double>::min()));
  const at::Tensor upper = std::get<0>(at::linalg_cholesky_ex(gram, /*upper=*/true));
  const at::Tensor identity = at::eye(gram.size(1), gram.options());
  return at::linalg_solve_triangular(upper, identity, /*upper=*/true).div_(peak);
}

}  // namespace halay::detail
