#include "torch_ops/optimizer/exchange/gradient_values.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "torch_ops/ops/core/call.h"

namespace halay::detail {

bool lies_in_order(const at::Tensor& tensor, at::IntArrayRef strides) {
  const at::IntArrayRef sizes = tensor.sizes(), own = tensor.strides();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1 && own[i] != strides[i]) return false;
  }
  return !tensor.is_conj() && !tensor.is_neg();
}

std::pair<const std::byte*, const std::byte*> memory_of(const at::Tensor& tensor) {
  const auto* begin = static_cast<const std::byte*>(tensor.const_data_ptr());
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                          tensor.itemsize())};
}

void copy_gradient(const at::Tensor& gradient, const at::Tensor& to) {
  if (gradient.defined()) {
    to.copy_(is_dense(gradient) ? gradient : gradient.to_dense());
  } else {
    to.zero_();
  }
}

bool takes_result_in_place(const Parameter& parameter) {
  const at::Tensor& gradient = parameter.gradient();
  return is_dense(gradient) && gradient.scalar_type() == parameter.status.dtype() &&
         gradient.sizes() == parameter.value().sizes() && !gradient._is_zerotensor() &&
         at::has_internal_overlap(gradient) != at::MemOverlap::Yes;
}

void write_result(const Parameter& parameter, const at::Tensor& values, bool may_keep_values) {
  const at::Tensor& value = parameter.value();
  const at::ScalarType dtype = parameter.status.dtype();
  at::Tensor& gradient = value.mutable_grad();
  if (!parameter.status.has(GradientStatus::kDense)) {
    gradient = values.to(dtype).to_sparse(parameter.status.sparse_dim());
  } else if (takes_result_in_place(parameter)) {
    if (!gradient.is_same(values)) gradient.copy_(values);
  } else if (!has_memory(value)) {
    gradient = at::empty(value.sizes(), values.options().dtype(dtype)).copy_(values);
  } else if (may_keep_values && values.scalar_type() == dtype &&
             values.strides() == value.strides()) {
    gradient = values;
  } else {
    gradient = at::empty_like(value, dtype).copy_(values);
  }
}

}  // namespace halay::detail
