// Takes the place of this folder's other files in a build without NCCL.

#include <halay/runtime.h>

#include "runtime/backends/gpu/nccl/nccl_backend.h"

namespace halay {

bool nccl_built() {
  return false;
}

std::unique_ptr<Backend> cuda::make_nccl_backend(const Channel& /*members*/,
                                                 const std::shared_ptr<Device>& /*device*/,
                                                 const std::shared_ptr<Scratch>& /*scratch*/,
                                                 const std::function<void()>& /*wake*/) {
  throw Error(ErrorCode::Aborted, "Halay was built without NCCL");
}

int cuda::nccl_version() {
  return 0;
}

}  // namespace halay
