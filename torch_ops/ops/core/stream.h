#pragma once

// LibTorch's CUDA streams, through the interfaces that its CPU build has too.

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

namespace halay::detail {

/// The calling thread's current stream on a GPU.
c10::Stream current_torch_stream(at::Device device);

/// The same as a cudaStream_t, or null for the CPU.
void* current_stream(at::Device device);

/// Whether that stream is being captured into a CUDA graph. False for the CPU.
bool is_capturing(at::Device device);

/// Makes the current stream wait for all that is queued on `other`.
void wait_for_stream(c10::Stream other);

/// Keeps the stream that allocated `storage` from reusing it before the current one is done with
/// it.
void use_on_current_stream(const c10::Storage& storage);

}  // namespace halay::detail
