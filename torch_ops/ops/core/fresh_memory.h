#pragma once

// Memory that an op is about to fill. It comes from LibTorch's own allocator, so results are
// ordinary tensors. A large block is new to the process each time, and faulting it in by 4 KiB
// would take ten times as long as filling it. So Linux is asked for huge pages.

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// Calls no ATen op, so it may run on the engine's thread.
c10::Storage fresh_storage(std::size_t bytes, at::DeviceType device);

/// at::empty().
at::Tensor fresh_tensor(at::IntArrayRef sizes, const at::TensorOptions& options);

}  // namespace halay::detail
