#pragma once

#include <ATen/EmptyTensor.h>

#include "torch_ops/ops/core/call.h"

namespace halay::dist {

/// The memory of one of the caller's tensors that an op uses.
struct Extent {
  std::uintptr_t begin = 0, end = 0;
  bool is_written = false;
  /// Of every `period` bytes it has at most the first `width`, as some columns of a matrix do. 0 if
  /// it has no such gaps.
  std::size_t period = 0, width = 0;

  bool overlaps(const Extent& other) const {
    if (begin >= other.end || other.begin >= end) return false;
    if (period == 0 || period != other.period) return true;
    const std::size_t shift = (other.begin % period + period - begin % period) % period;
    return shift < width || shift + other.width > period;
  }

  bool conflicts_with(const Extent& other) const {
    return (is_written || other.is_written) && overlaps(other);
  }
};
using Extents = c10::SmallVector<Extent, 2>;

/// Empty for a tensor without memory of its own. A sparse one gets new memory from its op, so the
/// object's address stands for it.
inline Extent extent_of(const at::Tensor& tensor, bool is_written) {
  if (tensor.defined() && tensor.is_sparse()) {
    const auto object = reinterpret_cast<std::uintptr_t>(tensor.unsafeGetTensorImpl());
    return {object, object + 1, is_written};
  }
  if (!tensor.defined() || !detail::has_memory(tensor) || tensor.numel() == 0) return {};
  const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
  if (tensor.is_contiguous()) return {begin, begin + tensor.nbytes(), is_written};
  const std::size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  std::size_t period = 0, rows = 1;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const std::size_t stride = tensor.stride(dim) * tensor.itemsize();
    if (tensor.size(dim) == 1 || stride <= period) continue;
    period = stride;
    rows = tensor.size(dim);
  }
  return {begin, begin + bytes, is_written, period, bytes - (rows - 1) * period};
}

}  // namespace halay::dist
