// Takes the place of this folder's other files in a build without CUDA or NCCL.

#include <halay/runtime.h>

#include "runtime/nccl/nccl_backend.h"

namespace halay {

bool nccl_built() {
  return false;
}

std::unique_ptr<DeviceBackend> make_nccl_backend(mpi::Communicator /*members*/,
                                                 timeline::Recorder* /*recorder*/) {
  return nullptr;
}

}  // namespace halay
