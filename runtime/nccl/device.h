#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <mutex>

#include "runtime/fusion/batch.h"

namespace halay::cuda {

/// Throws Aborted, naming `call`, unless `code` is cudaSuccess.
void check(cudaError_t code, const char* call);

class Event;

/// This rank's one GPU, and a pool of events on it. Thread-safe.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  /// The first call chooses the GPU. Throws InvalidArgument for another one after that.
  void bind(int index);

  /// Makes it the calling thread's device, before any other CUDA call. The device before is never
  /// restored, since on a new thread that would create a context on GPU 0.
  void select() const;
  bool try_select() const { return cudaSetDevice(index_) == cudaSuccess; }

  std::shared_ptr<Event> record(cudaStream_t stream);

 private:
  friend class Event;
  std::atomic<int> index_ = -1;
  std::mutex mutex_;
  std::vector<cudaEvent_t> idle_events_;
};

/// A recorded event, which goes back to the pool. Waits that were queued keep their snapshot of it.
class Event final : public Fence {
 public:
  explicit Event(std::shared_ptr<Device> device);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override;

  void order(void* stream) override;
  bool has_passed() const;

 private:
  friend class Device;
  std::shared_ptr<Device> device_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace halay::cuda
