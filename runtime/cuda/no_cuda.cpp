// Takes the place of this folder's back ends in a build without CUDA.

#include <halay/runtime.h>

#include "runtime/cuda/gpu_backend.h"

namespace halay {

bool cuda_built() {
  return false;
}

std::unique_ptr<DeviceBackend> make_gpu_backend(mpi::Communicator /*members*/,
                                                std::unique_ptr<Backend> /*on_host*/,
                                                const Tree& /*tree*/, const Settings& /*settings*/,
                                                timeline::Recorder* /*recorder*/) {
  return nullptr;
}

CudaInventory take_cuda_inventory() {
  return {.problem = "this build cannot look for any"};
}

}  // namespace halay
