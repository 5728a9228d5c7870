#include "runtime/backends/gpu/gpu.h"

#include <halay/cuda.h>
#include <halay/runtime.h>

#include <bit>

#include "runtime/backends/gpu/cuda/choice.h"
#include "runtime/backends/gpu/gpu_backend.h"
#include "support/text.h"

namespace halay {
namespace cuda {
namespace {

std::string format_cuda_version(int version) {
  return concat(version / 1000, '.', version % 1000 / 10);
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const Settings& settings, std::function<void()> wake)
      : shared_{settings, std::move(wake)} {}

  std::unique_ptr<Backend> open(const Group& group, const Tree& tree, Channel members,
                                std::unique_ptr<Backend> on_host) override {
    return make_gpu_backend(shared_, group, tree, std::move(members), std::move(on_host));
  }

  void bind(int device_index) override { device().bind(device_index); }

  std::shared_ptr<Fence> mark(int device_index, void* stream) override {
    device().bind(device_index);
    device().select();
    if (is_capturing(stream)) {
      throw Error(ErrorCode::InvalidArgument,
                  "its stream is being captured, and a collective cannot be part of a CUDA graph");
    }
    return device().record(static_cast<cudaStream_t>(stream));
  }

  std::shared_ptr<Fence> mark_again(void* stream) override {
    // That handle would mean this thread's stream. The legacy stream waits for every thread's.
    return device().record(stream == cudaStreamPerThread ? cudaStreamLegacy
                                                         : static_cast<cudaStream_t>(stream));
  }

  void enter() noexcept override {
    // A failure shows at the next call that is checked.
    if (device().index() >= 0) device().try_select();
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, std::span<const std::byte> element,
                                      int local_rank,
                                      std::vector<std::shared_ptr<Fence>>& ready) override {
    if (device().index() < 0) bind(local_rank % count_gpus());
    device().select();
    const IgnoreCaptures ignore_captures;
    std::shared_ptr<std::byte> memory = shared_.scratch->allocate(bytes, element);
    ready.push_back(shared_.scratch->mark());
    return memory;
  }

  bool is_launching() const override { return shared_.launching > 0; }

  std::string_view backend_name() const override { return shared_.backend_name.load(); }

 private:
  Device& device() const { return *shared_.device; }

  SharedGpuState shared_;
};

}  // namespace

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture),
        "cudaStreamIsCapturing");
  return capture != cudaStreamCaptureStatusNone;
}

}  // namespace cuda

bool cuda_built() {
  return true;
}

std::unique_ptr<Gpu> make_gpu(const Settings& settings, const std::function<void()>& wake) {
  return std::make_unique<cuda::CudaGpu>(settings, wake);
}

CudaInventory take_cuda_inventory() {
  CudaInventory inventory{.version = cuda::format_cuda_version(CUDART_VERSION)};
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    inventory.problem = "no NVIDIA driver was found";
    return inventory;
  }
  inventory.driver = cuda::format_cuda_version(driver);
  try {
    for (int index = 0, count = cuda::count_gpus(); index < count; ++index) {
      const cudaDeviceProp gpu = cuda::properties_of(index);
      inventory.gpus.push_back(concat(gpu.name, ", sm_", gpu.major, gpu.minor, ", ",
                                      gpu.totalGlobalMem >> 20, " MiB, ",
                                      cuda::format_uuid(std::bit_cast<cuda::Uuid>(gpu.uuid))));
    }
  } catch (const Error& error) {
    inventory.problem = error.reason();
  }
  return inventory;
}

}  // namespace halay
