#include "torch_ops/ops/core/stream.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <halay/cuda.h>
#include <halay/error.h>
#include <torch/version.h>

// c10::Stream tells its handle from LibTorch 2.11 on. Before that, only c10's CUDA header does.
#define HALAY_HAS_NATIVE_HANDLE (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 10)
#if !HALAY_HAS_NATIVE_HANDLE && defined(HALAY_TORCH_HAS_CUDA)
#include <c10/cuda/CUDAStream.h>
#endif

namespace halay::detail {
namespace {

void* native_handle([[maybe_unused]] c10::Stream stream) {
#if HALAY_HAS_NATIVE_HANDLE
  return stream.native_handle();
#elif defined(HALAY_TORCH_HAS_CUDA)
  return c10::cuda::CUDAStream(stream).stream();
#else
  throw Error(ErrorCode::InvalidArgument, "Halay was built with a LibTorch that has no CUDA");
#endif
}

// LibTorch's allocator caches blocks per stream, and has most of them for the default stream.
cuda::LentMemory lend_cached_memory(int device_index, std::size_t bytes) try {
  const at::Device device(at::kCUDA, static_cast<at::DeviceIndex>(device_index));
  const c10::impl::VirtualGuardImpl gpu(at::kCUDA);
  gpu.setDevice(device);
  const c10::Stream stream = gpu.getDefaultStream(device);
  const c10::StreamGuard guard(stream);
  const auto block = std::make_shared<at::DataPtr>(c10::GetAllocator(at::kCUDA)->allocate(bytes));
  return {{block, static_cast<std::byte*>(block->get())}, native_handle(stream)};
} catch (const c10::Error& error) {
  throw Error(ErrorCode::Aborted, error.what_without_backtrace());
}

[[maybe_unused]] const bool lender_is_set = []() noexcept {
  cuda::set_lender(lend_cached_memory);
  return true;
}();

}  // namespace

c10::Stream current_torch_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void* current_stream(at::Device device) {
  return device.is_cpu() ? nullptr : native_handle(current_torch_stream(device));
}

// The default stream cannot be captured, and asking about it could give GPU 0 a context.
bool is_capturing(at::Device device) {
  if (!device.is_cuda()) return false;
  void* stream = current_stream(device);
  return stream != nullptr && cuda::is_capturing(stream);
}

void wait_for_stream(c10::Stream other) {
  // An event's destructor selects the device before, and gives it a context.
  c10::impl::VirtualGuardImpl(other.device_type()).setDevice(other.device());
  c10::Event reached(other.device_type());
  reached.record(other);
  reached.block(current_torch_stream(other.device()));
}

void use_on_current_stream(const c10::Storage& storage) {
  if (storage.device().is_cpu()) return;
  const c10::impl::VirtualGuardImpl gpu(storage.device_type());
  gpu.recordDataPtrOnStream(storage.data_ptr(), gpu.getStream(storage.device()));
}

}  // namespace halay::detail
