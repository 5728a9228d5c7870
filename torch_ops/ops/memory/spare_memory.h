#pragma once

// The first touch of a page takes many times as long as a copy into it. So a newcomer touches the
// memory for the state that it expects on standby, while the others still train. Thread-safe.

#include <ATen/core/Tensor.h>

#include <vector>

namespace halay::detail {

/// Sets aside a block of each of these sizes in bytes, and frees any others.
void keep_spare_memory(const std::vector<std::size_t>& sizes);

/// A tensor on the CPU without values, in a spare block if one fits. `strides` must be dense.
at::Tensor empty_for_state(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype);

}  // namespace halay::detail
