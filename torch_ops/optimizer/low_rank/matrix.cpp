#include "torch_ops/optimizer/low_rank/matrix.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"
#include "torch_ops/optimizer/low_rank/factors.h"

namespace halay::detail {
namespace {

at::ScalarType factor_type(at::ScalarType dtype) {
  return c10::toRealValueType(dtype) == at::kDouble ? at::kDouble : at::kFloat;
}

std::int64_t columns_of(const Parameter& parameter) {
  const at::Tensor& value = parameter.value();
  return value.numel() / value.size(0) * (at::isComplexType(parameter.status.dtype()) ? 2 : 1);
}

bool lies_plainly(const at::Tensor& gradient) {
  return is_dense(gradient) && has_memory(gradient) && is_plain(gradient);
}

}  // namespace

bool Matrix::is_worth_compressing(const Parameter& parameter, int rank) {
  const at::Tensor& value = parameter.value();
  if (!parameter.status.has(GradientStatus::kDense) || value.dim() < 2 || value.numel() == 0)
    return false;
  const at::ScalarType dtype = parameter.status.dtype();
  if (at::isIntegralType(dtype, /*includeBool=*/true)) return false;
  const auto bytes = [](std::int64_t count, at::ScalarType type) {
    return static_cast<double>(count) * static_cast<double>(c10::elementSize(type));
  };
  return 2.0 * rank * bytes(value.size(0) + columns_of(parameter), factor_type(dtype)) <=
         bytes(value.numel(), dtype);
}

Matrix::Matrix(const Parameter& parameter, int rank, LowRankState::Memory& memory)
    : sizes_(parameter.value().sizes()), dtype_(parameter.status.dtype()), memory_(&memory) {
  const auto options = at::device(parameter.value().device()).dtype(factor_type(dtype_));
  const std::int64_t rows = sizes_[0], columns = columns_of(parameter);
  const auto fits = [](const at::Tensor& kept, at::IntArrayRef sizes) {
    return kept.defined() && kept.sizes() == sizes;
  };
  noise_ = random_columns(columns, rank, options);
  memory.factor = fits(memory.factor, {columns, rank}) ? memory.factor.to(options) : noise_;
  memory.error = fits(memory.error, {rows, columns}) ? memory.error.to(options)
                                                     : at::zeros({rows, columns}, options);
  proxy_ = at::empty({rows, rank}, options);
  proxy_.mutable_grad() = at::zeros({rows, rank}, options);
}

bool Matrix::takes(const at::Tensor& gradient) const {
  return is_dense(gradient) && !gradient.is_nested() && gradient.device() == proxy_.device() &&
         gradient.scalar_type() == dtype_ && gradient.sizes() == at::IntArrayRef(sizes_);
}

at::Tensor Matrix::view_of(const at::Tensor& plain) const {
  return (plain.is_complex() ? at::view_as_real(plain) : plain).view({sizes_[0], -1});
}

// In the logical order, since ranks and checkpoints may differ in the order of memory.
at::Tensor Matrix::values_of(const at::Tensor& gradient) const {
  const at::ScalarType real = proxy_.scalar_type();
  const at::ScalarType wide = at::isComplexType(dtype_) ? c10::toComplexType(real) : real;
  if (lies_plainly(gradient) && gradient.scalar_type() == wide) return view_of(gradient);
  const at::Tensor copy = at::empty(sizes_, proxy_.options().dtype(wide));
  copy_gradient(gradient, copy);
  return view_of(copy);
}

CorrectedGradient Matrix::corrected(const at::Tensor& gradient,
                                    const at::Tensor& loss_scale) const {
  return {new_error_.defined() ? new_error_ : memory_->error, values_of(gradient), loss_scale};
}

void Matrix::set_error_aside() {
  new_error_ = at::zeros(memory_->error.sizes(), memory_->error.options());
  revision_ = 0;
}

void Matrix::take_error_back() {
  if (new_error_.defined()) memory_->error.add_(std::exchange(new_error_, {}));
}

void Matrix::project(const at::Tensor& gradient, std::uint64_t revision,
                     const at::Tensor& loss_scale) {
  if (revision_ == revision) return;
  products().project(corrected(gradient, loss_scale), memory_->factor, proxy_.grad());
  if (loss_scale.defined()) proxy_.grad().mul_(loss_scale.to(proxy_.device()));
  revision_ = revision;
}

void Matrix::write_product(const Parameter& parameter, const at::Tensor& left,
                           const at::Tensor& right) const {
  if (takes_result_in_place(parameter) && lies_plainly(parameter.gradient())) {
    products().multiply(left, right, view_of(parameter.gradient()));
  } else {
    const at::Tensor values = at::empty(sizes_, proxy_.options().dtype(dtype_));
    products().multiply(left, right, view_of(values));
    write_result(parameter, values, /*may_keep_values=*/true);
  }
}

}  // namespace halay::detail
