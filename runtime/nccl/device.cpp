#include "runtime/nccl/device.h"

#include <halay/error.h>

#include "runtime/common/text.h"

namespace halay::cuda {

void check(cudaError_t code, const char* call) {
  if (code == cudaSuccess) return;
  throw Error(ErrorCode::Aborted, concat(call, " failed: ", cudaGetErrorString(code)));
}

Device::~Device() {
  // At exit CUDA may have unloaded itself already, and has then freed everything.
  if (idle_events_.empty() || !try_select()) return;
  for (cudaEvent_t event : idle_events_) cudaEventDestroy(event);
}

void Device::bind(int index) {
  int bound = index_;
  if (bound < 0) {
    if (const cudaError_t code = cudaSetDevice(index); code != cudaSuccess) {
      cudaGetLastError();
      throw Error(ErrorCode::InvalidArgument,
                  concat("GPU ", index, " cannot be used: ", cudaGetErrorString(code)));
    }
    if (index_.compare_exchange_strong(bound, index)) return;
  }
  if (bound == index) return;
  throw Error(ErrorCode::InvalidArgument,
              concat("a tensor is on GPU ", index, ", but this rank works on GPU ", bound,
                     ". Start one rank for each GPU, and put its tensors on halay::device()."));
}

void Device::select() const {
  check(cudaSetDevice(index_), "cudaSetDevice");
}

std::shared_ptr<Event> Device::record(cudaStream_t stream) {
  select();
  auto event = std::make_shared<Event>(shared_from_this());
  check(cudaEventRecord(event->event_, stream), "cudaEventRecord");
  return event;
}

Event::Event(std::shared_ptr<Device> device) : device_(std::move(device)) {
  const std::scoped_lock lock(device_->mutex_);
  if (device_->idle_events_.empty()) {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
    return;
  }
  event_ = device_->idle_events_.back();
  device_->idle_events_.pop_back();
}

Event::~Event() {
  const std::scoped_lock lock(device_->mutex_);
  device_->idle_events_.push_back(event_);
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

}  // namespace halay::cuda
