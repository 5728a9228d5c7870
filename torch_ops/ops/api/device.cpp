#include <c10/core/impl/VirtualGuardImpl.h>
#include <halay/torch/collectives.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>

namespace halay {
namespace {

int usable_gpus() {
  if (!c10::impl::hasDeviceGuardImpl(at::kCUDA)) return 0;
  return c10::impl::VirtualGuardImpl(at::kCUDA).deviceCount();
}

bool has_visible_gpus() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && (*visible == '\0' || *visible == '-')) return false;
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored);
}

}  // namespace

at::Device device() {
  const Runtime& runtime = halay::runtime();
  if (const int count = usable_gpus(); count > 0) {
    const at::Device gpu(at::kCUDA,
                         static_cast<at::DeviceIndex>(runtime.place().local_rank % count));
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(gpu);
    return gpu;
  }
  static std::once_flag warned;
  std::call_once(warned, [&] {
    if (runtime.place().local_rank != 0 || !has_visible_gpus()) return;
    runtime.warn(
        "this machine has NVIDIA GPUs that this LibTorch cannot use, so training runs on the CPU. "
        "Use a CUDA build that suits the driver, or set CUDA_VISIBLE_DEVICES= if that is "
        "intended.");
  });
  return at::kCPU;
}

}  // namespace halay
