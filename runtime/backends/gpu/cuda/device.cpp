#include "runtime/backends/gpu/cuda/device.h"

#include <bit>

#include <halay/error.h>

#include "support/language.h"
#include "support/text.h"

namespace halay::cuda {

void check(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  throw Error(ErrorCode::Aborted, concat(call, " failed: ", cudaGetErrorString(code)));
}

IgnoreCaptures::IgnoreCaptures() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  former_mode_ = mode;
}

IgnoreCaptures::~IgnoreCaptures() {
  auto mode = static_cast<cudaStreamCaptureMode>(former_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return properties;
}

int count_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

Device::~Device() {
  // At exit CUDA may have unloaded itself already, and has then freed everything.
  if (index_ < 0 || try_select() != cudaSuccess) return;
  for (const Pool& pool : pools_) {
    for (cudaEvent_t event : pool.idle) cudaEventDestroy(event);
  }
}

void Device::bind(int index) {
  const std::scoped_lock lock(mutex_);
  if (index_ < 0) {
    if (const cudaError_t code = cudaSetDevice(index); code != cudaSuccess) {
      throw Error(ErrorCode::InvalidArgument,
                  concat("GPU ", index, " cannot be used: ", cudaGetErrorString(code)));
    }
    index_ = index;
  }
  if (index_ == index) return;
  throw Error(ErrorCode::InvalidArgument,
              concat("the tensor is on GPU ", index, ", but this rank works on GPU ", index_.load(),
                     ". Start one rank for each GPU, and put its tensors on ",
                     spell(program_language(), "device()"), '.'));
}

const Uuid& Device::uuid() {
  if (!uuid_) uuid_ = std::bit_cast<Uuid>(properties_of(index_).uuid);
  return *uuid_;
}

cudaError_t Device::try_select() const {
  return cudaSetDevice(index_);
}

std::shared_ptr<Event> Device::record(cudaStream_t stream, Timing timing) {
  auto event = std::make_shared<Event>(shared_from_this(), timing);
  check(cudaEventRecord(event->event_, stream), "cudaEventRecord");
  return event;
}

cudaEvent_t Device::borrow(Timing timing) {
  constexpr std::size_t kFirstEvents = 256;
  const std::scoped_lock lock(mutex_);
  Pool& pool = pools_.at(static_cast<std::size_t>(timing));
  if (pool.idle.empty()) {
    // How many are in use at once depends on timing. Doubling soon leaves room for any step.
    const std::size_t wanted = std::max(2 * pool.made, kFirstEvents);
    pool.idle.reserve(wanted);
    for (; pool.made < wanted; ++pool.made) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(
                &event, timing == Timing::On ? cudaEventDefault : cudaEventDisableTiming),
            "cudaEventCreateWithFlags");
      pool.idle.push_back(event);
    }
  }
  cudaEvent_t event = pool.idle.back();
  pool.idle.pop_back();
  return event;
}

void Device::give_back(cudaEvent_t event, Timing timing) {
  const std::scoped_lock lock(mutex_);
  pools_[static_cast<std::size_t>(timing)].idle.push_back(event);
}

void Event::order(void* stream) {
  device_->select();
  check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event_), "cudaStreamWaitEvent");
}

bool Event::has_passed() const {
  const cudaError_t code = cudaEventQuery(event_);
  if (code == cudaErrorNotReady) return false;
  check(code, "cudaEventQuery");
  return true;
}

Duration Event::since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_, event_), "cudaEventElapsedTime");
  return std::chrono::round<Duration>(std::chrono::duration<double, std::milli>(milliseconds));
}

}  // namespace halay::cuda
