// CUDA's runtime API.

#include <cstring>
#include <set>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/memory.h"
#include "tests/gpu/emulator/stream.h"

using namespace halay::emulator;

namespace {

using Time = std::chrono::steady_clock::time_point;

constexpr cudaError_t kCudaInjected = cudaErrorUnknown;

struct Kernels {
  std::mutex mutex;
  std::set<const void*> loaded;
};

Kernels& kernels() {
  static auto* const instance = new Kernels;
  return *instance;
}

// The frame of each call that needs a context, and cannot fail by itself.
template <typename Action>
cudaError_t call(const char* function, Action action) {
  if (!attempt_on_device(function)) return kCudaInjected;
  action();
  return cudaSuccess;
}

std::atomic<bool> captures_globally = false;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

void require_no_capture(const char* function) {
  require(!captures_globally || capture_mode != cudaStreamCaptureModeGlobal, function,
          " spoils the capture of a graph");
}

bool exists(int device) {
  return device >= 0 && device < std::ssize(visible_gpus());
}

}  // namespace

struct CUevent_st {  // NOLINT(readability-identifier-naming): CUDA's name.
  bool timed;
  Stream::Point point{};
  std::shared_ptr<Time> time{};

  // CUDA would call it passed.
  const Stream::Point& recorded(const char* function) const {
    require(point.stream != nullptr, function, " got an event that was never recorded");
    return point;
  }
};

cudaError_t halay::emulator::launch(const cudaLaunchConfig_t& config, const void* kernel,
                                    std::function<void()> grid) {
  if (config.gridDim.x == 0 || config.blockDim.x > 1024) return cudaErrorInvalidConfiguration;
  return call("cudaLaunchKernelEx", [&] {
    const std::scoped_lock lock(kernels().mutex);
    require(kernels().loaded.contains(kernel), "a kernel is launched that was not loaded before");
    Stream::of(config.stream).queue("a kernel", std::move(grid));
  });
}

// NOLINTBEGIN(readability-identifier-naming): the parameters have CUDA's names.

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case kCudaInjected: return "injected error";
    default: return "some error";
  }
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (!attempt(__func__)) return kCudaInjected;
  *count = static_cast<int>(visible_gpus().size());
  return *count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!attempt("cudaGetDeviceProperties")) return kCudaInjected;
  if (!exists(device)) return cudaErrorInvalidDevice;
  *prop = {};
  std::strcpy(prop->name, "Emulated GPU");
  std::memset(prop->uuid.bytes, 0xa0 + visible_gpus()[device], sizeof(prop->uuid.bytes));
  prop->major = 9;
  prop->totalGlobalMem = std::size_t{32} << 30;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return visible_gpus().empty() ? cudaErrorNoDevice : cudaErrorInvalidDevice;
  set_device_lazily(device);
  return call(__func__, [] {});
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return call(__func__, [&] { *leastPriority = 0, *greatestPriority = -5; });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attr, const void* func) {
  return call(__func__, [&] {
    *attr = {};
    const std::scoped_lock lock(kernels().mutex);
    kernels().loaded.insert(func);
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  require(flags == cudaStreamNonBlocking, "a new stream would wait for the default stream");
  return call(__func__, [&] { *pStream = Stream::make(/*blocking=*/false).handle(); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { Stream::of(stream).destroy(); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  require_no_capture(__func__);
  if (!attempt_on_device(__func__)) return kCudaInjected;
  return Stream::of(stream).now().has_passed() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  require_no_capture(__func__);
  return call(__func__, [&] { Stream::of(stream).now().wait(); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const char* name = __func__;
  return call(name, [&] {
    Stream::of(stream).queue(name, [point = event->recorded(name)] { point.wait(); });
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  return call(__func__,
              [&] { Stream::of(stream).queue("a host function", [=] { fn(userData); }); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(__func__, [&] {
    Stream::of(stream).capturing = true;
    if (mode == cudaStreamCaptureModeGlobal) captures_globally = true;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, capture_mode); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  captures_globally = false;
  return call(__func__, [&] { Stream::of(stream).capturing = false, *pGraph = nullptr; });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return call(__func__, [&] {
    *pCaptureStatus =
        Stream::of(stream).capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, [&] { *event = new CUevent_st{(flags & cudaEventDisableTiming) == 0}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const char* name = __func__;
  return call(name, [&] {
    event->time = std::make_shared<Time>();
    event->point = Stream::of(stream).queue(
        name, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  require_no_capture(__func__);
  if (!attempt_on_device(__func__)) return kCudaInjected;
  return event->recorded(__func__).has_passed() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const char* name = "cudaEventElapsedTime";
  if (!attempt_on_device(name)) return kCudaInjected;
  if (!start->timed || !end->timed) return cudaErrorInvalidResourceHandle;
  if (!start->recorded(name).has_passed() || !end->recorded(name).has_passed()) {
    return cudaErrorNotReady;
  }
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  require_no_capture(__func__);
  return call(__func__, [&] { *devPtr = allocate_on_device(size); });
}

cudaError_t cudaFree(void* devPtr) {
  require_no_capture(__func__);
  return call(__func__, [&] { Stream::synchronize_all(), free_on_device(devPtr); });
}

cudaError_t cudaMallocAsync(void** devPtr, std::size_t size, cudaStream_t /*hStream*/) {
  require_no_capture(__func__);
  return call(__func__, [&] { *devPtr = allocate_on_device(size); });
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t hStream) {
  require_no_capture(__func__);
  return call(__func__,
              [&] { Stream::of(hStream).queue("a free", [=] { free_on_device(devPtr); }); });
}

cudaError_t cudaMallocHost(void** ptr, std::size_t size) {
  require_no_capture(__func__);
  return call(__func__, [&] { *ptr = allocate_pinned(size); });
}

cudaError_t cudaFreeHost(void* ptr) {
  require_no_capture(__func__);
  return call(__func__, [&] { Stream::synchronize_all(), free_pinned(ptr); });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, std::size_t count, cudaStream_t stream) {
  return call(__func__, [&] {
    Stream::of(stream).queue(
        "a memset", [=] { std::memset(reach(devPtr, count, "a memset").get(), value, count); });
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool from_host = kind == cudaMemcpyHostToDevice, to_host = kind == cudaMemcpyDeviceToHost;
  return call(__func__, [&] {
    if (count == 0) return;
    // Pageable memory is read at once, and written before the call returns.
    std::shared_ptr<std::vector<std::byte>> staged;
    if (from_host && !is_pinned(src, count)) {
      const auto* first = static_cast<const std::byte*>(src);
      staged = std::make_shared<std::vector<std::byte>>(first, first + count);
    }
    const Stream::Point done = Stream::of(stream).queue("a copy", [=] {
      const auto from = from_host ? nullptr : reach(src, count, "a copy");
      const auto to = to_host ? nullptr : reach(dst, count, "a copy");
      std::memcpy(to ? to.get() : dst, staged ? staged->data() : from ? from.get() : src, count);
    });
    if (to_host && !is_pinned(dst, count) && attempt("a copy to pageable memory")) done.wait();
  });
}

// NOLINTEND(readability-identifier-naming)
