#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/version.h>

#include "torch_ops/launch.h"

// c10::Stream tells its handle from LibTorch 2.11 on. Before that, only c10's CUDA header does.
#define HALAY_HAS_NATIVE_HANDLE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 10)
#if !HALAY_HAS_NATIVE_HANDLE && defined(HALAY_TORCH_HAS_CUDA)
#include <c10/cuda/CUDAStream.h>
#endif

namespace halay::detail {

void* current_stream(at::Device device) {
  if (device.is_cpu()) return nullptr;
#if HALAY_HAS_NATIVE_HANDLE
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
#elif defined(HALAY_TORCH_HAS_CUDA)
  return c10::cuda::getCurrentCUDAStream(device.index()).stream();
#else
  throw Error(ErrorCode::InvalidArgument, "Halay was built with a LibTorch that has no CUDA");
#endif
}

void use_on_current_stream(const c10::Storage& storage) {
  if (storage.device().is_cpu()) return;
  const c10::impl::VirtualGuardImpl gpu(storage.device_type());
  gpu.recordDataPtrOnStream(storage.data_ptr(), gpu.getStream(storage.device()));
}

}  // namespace halay::detail
