#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// Of the dtype, the shape and the values, whatever their layout. 0 if it is undefined.
std::uint64_t checksum_of(const at::Tensor& tensor);

}  // namespace halay::detail
