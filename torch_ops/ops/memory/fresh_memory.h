#pragma once

// Memory that an op is about to fill. It comes from LibTorch's own allocator, so results are
// ordinary tensors. Faulting a large block in by 4 KiB would take ten times as long as filling
// it. So it is the block of an earlier result if possible, and otherwise asks for huge pages.

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// Calls no ATen op, so it may run on the engine's thread.
c10::Storage fresh_storage(std::size_t bytes, at::DeviceType device);

/// A contiguous tensor on a CPU's storage.
at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes);

/// at::empty().
at::Tensor fresh_tensor(at::IntArrayRef sizes, const at::TensorOptions& options);

}  // namespace halay::detail
