// Gives a CPU build of LibTorch a "cuda" device on the emulated GPUs, through the registries that
// its CUDA build uses: devices, streams, events and memory. torch_kernels.cpp has the ops.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda_runtime_api.h>

#include <map>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/stream.h"

namespace halay::emulator {
namespace {

void check(cudaError_t code) {
  TORCH_CHECK(code == cudaSuccess, cudaGetErrorString(code));
}

c10::Device current() {
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(current_device())};
}

// A stream's id is its handle, and the default stream's is 0.
thread_local c10::StreamId current_stream = 0;

cudaStream_t handle_of(c10::StreamId id) {
  return reinterpret_cast<cudaStream_t>(id);  // NOLINT(performance-no-int-to-ptr)
}

// LibTorch reuses a freed block at once on the stream that it was made on, unless it was told of
// others. Here the block is freed at that point of the stream, so any later use is a violation.
class Allocator final : public c10::Allocator {
 public:
  static Allocator& instance() {
    static auto* const allocator = new Allocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = nullptr;
    if (bytes == 0) return {nullptr, current()};
    check(cudaMallocAsync(&memory, bytes, handle_of(current_stream)));
    attempt("LibTorch's allocator");
    used_on(memory, current_stream);
    const std::scoped_lock lock(mutex_);
    device_ = current();
    sizes_[memory] = static_cast<std::int64_t>(bytes);
    usage_.now += sizes_[memory];
    usage_.peak = std::max(usage_.peak, usage_.now);
    return {memory, memory, release, current()};
  }

  // On the default stream, whichever is current, as in LibTorch.
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, nullptr));
  }

  TorchMemory take_usage() {
    const std::scoped_lock lock(mutex_);
    return {usage_.now, std::exchange(usage_.peak, usage_.now)};
  }

  void used_on(void* memory, c10::StreamId stream) {
    const std::scoped_lock lock(mutex_);
    streams_[memory].push_back(stream);
  }

  static void release(void* memory) {
    const std::scoped_lock lock(instance().mutex_);
    // LibTorch lets any thread free a block, whichever device is current there.
    const c10::DeviceGuard guard(instance().device_);
    instance().usage_.now -= instance().sizes_.extract(memory).mapped();
    const std::vector<c10::StreamId> streams = instance().streams_.extract(memory).mapped();
    for (const c10::StreamId other : std::span(streams).subspan(1)) {
      Stream::of(handle_of(streams[0]))
          .queue("a free", [point = Stream::of(handle_of(other)).now()] { point.wait(); });
    }
    check(cudaFreeAsync(memory, handle_of(streams[0])));
  }

 private:
  std::mutex mutex_;
  std::map<void*, std::vector<c10::StreamId>> streams_;  // The first is the block's own.
  std::map<void*, std::int64_t> sizes_;
  c10::Device device_{c10::kCUDA};  // A process uses only one.
  TorchMemory usage_{};
};

// Like LibTorch's, it keeps a block that is freed, since a copy may still be writing to it.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes));
    return {memory, c10::kCPU};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Lazily, since a CPU build's autograd engine selects every device when it starts its threads.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(visible_gpus().size());
  }
  c10::Device getDevice() const override { return current(); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) set_device_lazily(static_cast<unsigned char>(device.index()));
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return c10::Stream(c10::Stream::UNSAFE, device,
                       reinterpret_cast<c10::StreamId>(Stream::make(/*blocking=*/false).handle()));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(current_stream, stream.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override {
    return handle_of(stream.id());
  }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    Stream::synchronize_all();  // A process uses only one emulated GPU.
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    check(cudaStreamSynchronize(handle_of(stream.id())));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Stream::Point;
    *static_cast<Stream::Point*>(*event) = Stream::of(handle_of(stream.id())).now();
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    Stream::of(handle_of(stream.id()))
        .queue("a wait", [point = *static_cast<Stream::Point*>(event)] { point.wait(); });
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Stream::Point*>(event)->has_passed();
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Stream::Point*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (data.get_deleter() == Allocator::release)
      Allocator::instance().used_on(data.get(), stream.id());
  }
};

// NOLINTNEXTLINE(readability-identifier-naming): LibTorch looks it up by this name.
struct CUDAHooks final : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs /*arguments*/) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  // For torch::manual_seed(). The ops draw from the CPU's.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return index == current().index();
  }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
};

}  // namespace

TorchMemory take_torch_memory() {
  return Allocator::instance().take_usage();
}

}  // namespace halay::emulator

// NOLINTBEGIN(bugprone-throwing-static-initialization, misc-use-anonymous-namespace)
namespace at {
using halay::emulator::CUDAHooks;
REGISTER_CUDA_HOOKS(CUDAHooks)
C10_REGISTER_GUARD_IMPL(CUDA, halay::emulator::Guard)
REGISTER_ALLOCATOR(kCUDA, &halay::emulator::Allocator::instance())
}  // namespace at
// NOLINTEND(bugprone-throwing-static-initialization, misc-use-anonymous-namespace)
