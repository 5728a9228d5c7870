#pragma once

#include "runtime/backends/backend.h"
#include "runtime/backends/gpu/cuda/device.h"

namespace halay::cuda {

/// Copies CUDA buffers to pinned memory, lets `on_host` do the op there, and copies the results
/// back. `on_host` must outlive it, and the device must be selected for every call.
std::unique_ptr<Backend> make_host_backend(Backend& on_host, const std::shared_ptr<Device>& device);

}  // namespace halay::cuda
