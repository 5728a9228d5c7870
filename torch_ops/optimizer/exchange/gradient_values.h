#pragma once

// Reading a gradient for an exchange, and writing the result. Autograd must be off.

#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

inline bool is_dense(const at::Tensor& gradient) {
  return gradient.defined() && gradient.layout() == at::kStrided;
}

/// Whether its memory holds its values as they are, with these strides.
bool lies_in_order(const at::Tensor& tensor, at::IntArrayRef strides);

/// Where its values begin and end.
std::pair<const std::byte*, const std::byte*> memory_of(const at::Tensor& tensor);

/// Copies a gradient that may be sparse, or missing, which counts as zero.
void copy_gradient(const at::Tensor& gradient, const at::Tensor& to);

/// Whether a result can go into the gradient's own memory.
bool takes_result_in_place(const Parameter& parameter);

/// Makes dense `values` the gradient, which stays sparse if every rank's is. If nobody else uses
/// their memory, they may become the gradient themselves.
void write_result(const Parameter& parameter, const at::Tensor& values, bool may_keep_values);

}  // namespace halay::detail
