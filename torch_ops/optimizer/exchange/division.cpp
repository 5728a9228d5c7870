#include "torch_ops/optimizer/exchange/division.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>

#include "torch_ops/ops/core/call.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"

namespace halay::detail {

bool Division::fits(const at::Tensor& tensor) const {
  return has_memory(tensor) && !tensor._is_zerotensor() &&
         tensor.sizes() == at::IntArrayRef(sizes) && lies_in_order(tensor, strides);
}

at::Tensor Division::allocate_whole(const at::TensorOptions& options) const {
  return at::empty_strided(sizes, strides, options);
}

at::Tensor Division::in_order(const at::Tensor& tensor, at::ScalarType type) const {
  if (fits(tensor) && tensor.scalar_type() == type) return tensor;
  at::Tensor copy = allocate_whole(at::device(tensor.device()).dtype(type));
  copy_gradient(tensor, copy);
  return copy;
}

at::Tensor Division::share_of(const at::Tensor& whole, int member) const {
  if (!is_split() && member == owner) return whole;
  return whole.as_strided({counts[member]}, {1}, whole.storage_offset() + begin(member));
}

const at::Tensor& GradientShare::room(at::ScalarType type, at::Device device) {
  if (values.defined() && values.scalar_type() == type && values.device() == device) return values;
  const c10::InferenceMode stays_writable(false);
  const auto options = at::device(device).dtype(type);
  const bool has_all = !division.is_split() && division.is_mine();
  values = has_all ? division.allocate_whole(options) : at::empty({division.count()}, options);
  return values;
}

}  // namespace halay::detail
