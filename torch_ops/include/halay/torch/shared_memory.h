#pragma once

// CPU tensors that the other ranks of a host can reach, so that collectives need not copy them.
// None of these calls involves another rank or needs init().

#include <ATen/core/Tensor.h>

namespace halay {

/// Like torch::empty(), in shared memory. Throws InvalidArgument if /dev/shm has no room, or if the
/// options ask for anything but a dense tensor on the CPU.
at::Tensor empty_shared(at::IntArrayRef sizes, const at::TensorOptions& options = {});

/// Moves the tensor's storage there, with its values and all its views, and returns the tensor.
/// Throws InvalidArgument as above, and for a storage that cannot be resized, such as NumPy's.
at::Tensor move_to_shared_(const at::Tensor& tensor);

/// Whether its storage lies there.
bool in_shared_memory(const at::Tensor& tensor);

}  // namespace halay
