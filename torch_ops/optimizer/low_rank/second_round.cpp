// With P the reduced left factor, and T such that B = P T has orthonormal columns, the result is
// B B' M. Ranks may round T differently, so each sends W = M' B T', and the result is P W'. Both
// of those come out of an allreduce, and so have the same bits on all ranks.

#include "torch_ops/optimizer/low_rank/second_round.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "support/text.h"
#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/low_rank/factors.h"

namespace halay::detail {
namespace {

// W travels as float32, and T would magnify its rounding in a weaker direction of P.
constexpr double kLeftCutoff = 1e-4;
// The columns of W are at least of unit length, except where the gradients have been zeros. This
// much noise takes their place there, so that the next factor misses no direction for good.
constexpr double kNoise = 1e-5;
constexpr double kRightCutoff = 1e-6;
// Below it, a left factor leaves the right one and their product far from any overflow.
constexpr double kSafePeak = 1e20;
// The largest float16 is 65,504. This leaves room for rounding.
constexpr double kFloat16Peak = 65'500;
// On CPUs, one batch travels while the next is computed.
constexpr std::size_t kCpuBatchBytes = 32 << 10;

// Matrices of one shape, which share each kernel that works on factors, and one op.
struct Batch {
  at::Tensor stack(const auto& tensor_of) const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(members.size());
    for (const DueMatrix& each : members) tensors.push_back(tensor_of(*each.matrix));
    return at::stack(tensors);
  }

  const Matrix& first() const { return *members.front().matrix; }

  std::vector<DueMatrix> members;
  at::Tensor left{}, basis{}, coefficients{}, right{};  // P, B, B' M and W.
  at::Tensor rounded_left{}, rounded_right{};           // The result's factors.
  Handle handle{};
};

std::vector<Batch> cut_into_batches(std::span<const DueMatrix> matrices) {
  std::vector<Batch> batches;
  for (const DueMatrix& each : matrices) {
    const LowRankState::Memory& memory = each.matrix->memory();
    const auto has_room = [&](const Batch& batch) {
      const at::Tensor& other = batch.first().memory().error;
      return other.sizes() == memory.error.sizes() && other.device() == memory.error.device() &&
             batch.first().dtype() == each.matrix->dtype() &&
             (other.is_cuda() || batch.members.size() * memory.factor.nbytes() < kCpuBatchBytes);
    };
    auto batch = std::ranges::find_if(batches, has_room);
    if (batch == batches.end()) batch = batches.emplace(batch);
    batch->members.push_back(each);
  }
  return batches;
}

void send(const OptimizerContext& context, std::size_t number, Batch& batch,
          const at::Tensor& loss_scale, bool keeps_errors) {
  const at::ScalarType type = batch.first().proxy().scalar_type();
  batch.left = batch.stack([](const Matrix& each) { return each.proxy().grad(); });
  const at::Tensor left = batch.left.to(at::kDouble);
  const at::Tensor transform = orthonormalizer(left, kLeftCutoff);
  batch.basis = left.bmm(transform).to(type);
  std::vector<at::Tensor> coefficients;
  for (const auto& [parameter, matrix] : batch.members) {
    const at::Tensor basis = batch.basis[std::ssize(coefficients)];
    const CorrectedGradient corrected = matrix->corrected(parameter->gradient(), loss_scale);
    coefficients.push_back(matrix->products().coefficients(corrected, basis));
    if (keeps_errors) matrix->products().keep_error(corrected, basis, coefficients.back(), {});
  }
  batch.coefficients = at::stack(coefficients);
  const at::Tensor right = batch.coefficients.to(at::kDouble).mT().bmm(transform.mT());
  if (loss_scale.defined()) right.mul_(loss_scale.to(right.device()));
  batch.right = right.to(type).contiguous();
  Call call(Collective::Allreduce, context.reduction(concat("optimizer.factors.", number)));
  call.signature.unfused = batch.right.is_cuda();
  batch.handle = launch_async(context.runtime, std::move(call), batch.right, /*in_place=*/true);
}

at::Tensor as_real(const at::Tensor& values) {
  return values.is_complex() ? at::view_as_real(values.resolve_conj()) : values;
}

// The largest magnitude, or NaN: a scalar on the device of the last tensor.
at::Tensor peak_of(std::span<const at::Tensor> tensors) {
  std::unordered_map<at::Device, std::vector<at::Tensor>> by_device;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
    if (values.numel() == 0 || at::isIntegralType(values.scalar_type(), /*includeBool=*/true))
      continue;
    by_device[values.device()].push_back(as_real(values));
  }
  std::vector<at::Tensor> peaks;
  for (const auto& [device, values] : by_device) {
    const auto norms = at::_foreach_norm(values, std::numeric_limits<double>::infinity());
    peaks.push_back(at::stack(norms).max().to(tensors.back().device()));
  }
  return at::stack(peaks).max();
}

bool is_float16(const Matrix& matrix) {
  return c10::toRealValueType(matrix.dtype()) == at::kHalf;
}

// Whether the first round shows that the results will be finite. Each error can then be kept while
// its matrix is still in the cache, and while the right factors travel. Asking a GPU would wait.
bool cannot_overflow(std::span<const DueMatrix> matrices, std::vector<at::Tensor> results) {
  for (const DueMatrix& each : matrices) {
    if (is_float16(*each.matrix)) return false;
    results.push_back(each.matrix->proxy().grad());
  }
  if (!std::ranges::all_of(results, [](const at::Tensor& each) { return each.is_cpu(); }))
    return false;
  return peak_of(results).item<double>() < kSafePeak;
}

// With its error, a result may pass the range of float16 although no gradient has. Only as much as
// fits is given out, and the rest stays in the errors.
void fit_into_float16(Batch& batch) {
  const Products& products = batch.first().products();
  const at::Tensor left = products.round(batch.left);
  const at::Tensor product = at::empty({left.size(1), batch.right.size(1)}, batch.left.options());
  std::vector<at::Tensor> peaks;
  for (std::int64_t i = 0; i < left.size(0); ++i) {
    products.multiply(left[i], batch.rounded_right[i], product);
    peaks.push_back(product.abs_().max());
  }
  const at::Tensor excess = at::stack(peaks).div_(kFloat16Peak).clamp_min_(1).view({-1, 1, 1});
  batch.left.div_(excess);
  batch.coefficients.div_(excess);
}

void finish(const Batch& batch, const at::Tensor& loss_scale, const at::Tensor& is_finite,
            bool keeps_errors) {
  const at::Tensor mixed = batch.right.add(batch.first().noise(), kNoise).to(at::kDouble);
  const at::Tensor next =
      mixed.bmm(orthonormalizer(mixed, kRightCutoff)).to(batch.right.scalar_type());
  const at::Tensor factors = at::where(
      is_finite, next, batch.stack([](const Matrix& each) { return each.memory().factor; }));
  for (std::int64_t i = 0; i < std::ssize(batch.members); ++i) {
    const auto& [parameter, matrix] = batch.members[i];
    if (keeps_errors) {
      matrix->products().keep_error(matrix->corrected(parameter->gradient(), loss_scale),
                                    batch.basis[i], batch.coefficients[i], is_finite);
    }
    matrix->take_error_back();
    matrix->memory().factor = factors[i];
    matrix->write_product(*parameter, batch.rounded_left[i], batch.rounded_right[i]);
  }
}

}  // namespace

void run_second_round(const OptimizerContext& context, std::span<const DueMatrix> matrices,
                      std::vector<at::Tensor> whole, const at::Tensor& loss_scale) {
  std::vector<Batch> batches = cut_into_batches(matrices);
  const bool is_safe = cannot_overflow(matrices, whole);
  FirstError error;
  std::size_t sent = 0;
  error.attempt([&] {
    for (; sent < batches.size(); ++sent)
      send(context, sent, batches[sent], loss_scale, /*keeps_errors=*/is_safe);
  });
  for (std::size_t i = 0; i < sent; ++i) error.attempt([&] { synchronize(batches[i].handle); });
  error.rethrow();

  std::vector<at::Tensor> results = std::move(whole);
  for (Batch& batch : batches) {
    batch.rounded_right = batch.first().products().round(batch.right);
    if (is_float16(batch.first())) fit_into_float16(batch);
    batch.rounded_left = batch.first().products().round(batch.left);
    results.insert(results.end(), {batch.rounded_left, batch.rounded_right});
  }
  const at::Tensor is_finite = peak_of(results).isfinite();
  for (const Batch& batch : batches)
    finish(batch, loss_scale, is_finite.to(batch.left.device()), /*keeps_errors=*/!is_safe);
}

}  // namespace halay::detail
