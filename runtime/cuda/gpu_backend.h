#pragma once

// All that the rest of the runtime knows of CUDA. no_cuda.cpp stands in where it is not built.

#include <halay/settings.h>

#include "runtime/backend.h"
#include "runtime/mpi/communicator.h"
#include "runtime/negotiation/tree.h"

namespace halay {

/// The back end for CUDA buffers, or null in a build without CUDA. No device is touched before the
/// first CUDA op, so it also works on a machine without a driver.
///
/// At the first batch, ranks compare their GPUs and choose NCCL, or else copies to the host, where
/// `on_host` takes over. That must be a back end of its own, since it gets each batch when the
/// device has delivered it, which is in no common order with CPU batches. `tree` and `settings`
/// must outlive the result.
std::unique_ptr<DeviceBackend> make_gpu_backend(mpi::Communicator members,
                                                std::unique_ptr<Backend> on_host, const Tree& tree,
                                                const Settings& settings,
                                                timeline::Recorder* recorder);

/// What this process finds, without making a context on any GPU.
struct CudaInventory {
  std::string version{};  ///< Empty in a build without CUDA.
  std::string driver{};   ///< The newest CUDA that the driver supports. Empty without one.
  std::vector<std::string> gpus{};
  std::string problem{};  ///< Why there are none.
};
CudaInventory take_cuda_inventory();

}  // namespace halay
