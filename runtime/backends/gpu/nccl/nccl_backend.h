#pragma once

#include <functional>

// All that the rest of the runtime knows of NCCL. no_nccl.cpp stands in where it is not built.

#include "runtime/backends/backend.h"
#include "runtime/transport/channel.h"

namespace halay::cuda {

class Device;
class Scratch;

/// Only where nccl_built(). `members` must outlive it, and the device must be selected for every
/// call.
std::unique_ptr<Backend> make_nccl_backend(const Channel& members,
                                           const std::shared_ptr<Device>& device,
                                           const std::shared_ptr<Scratch>& scratch,
                                           const std::function<void()>& wake);

/// Of the library that is loaded, which may be LibTorch's own and not the header's. 0 without one.
int nccl_version();

}  // namespace halay::cuda
