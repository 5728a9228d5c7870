// Takes the place of this folder's back ends in a build without CUDA.

#include <halay/cuda.h>
#include <halay/runtime.h>

#include "runtime/backends/captures.h"
#include "runtime/backends/gpu/gpu.h"

namespace halay {

bool cuda_built() {
  return false;
}

bool cuda::is_capturing(void* /*stream*/) {
  return false;
}

cuda::IgnoreCaptures::IgnoreCaptures() = default;
cuda::IgnoreCaptures::~IgnoreCaptures() = default;

void cuda::set_lender(Lender /*allocate*/) noexcept {}

std::unique_ptr<Gpu> make_gpu(const Settings& /*settings*/, const std::function<void()>& /*wake*/) {
  return nullptr;
}

CudaInventory take_cuda_inventory() {
  return {.problem = "this build cannot look for any"};
}

}  // namespace halay
