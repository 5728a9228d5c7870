#pragma once

// The arithmetic of thin matrices. None of it waits for a device.

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// Random columns of about unit length. They depend on nothing but the arguments.
at::Tensor random_columns(std::int64_t length, std::int64_t count,
                          const at::TensorOptions& options);

/// For a stack of float64 matrices: the square ones that make their columns orthonormal, if
/// multiplied from the right. Directions that are weaker than `cutoff`, relative to the whole
/// matrix, shrink instead. So zeros stay zeros.
at::Tensor orthonormalizer(const at::Tensor& columns, double cutoff);

}  // namespace halay::detail
