#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "runtime/backends/captures.h"
#include "runtime/backends/gpu/cuda/choice.h"
#include "runtime/collectives/batch.h"

namespace halay::cuda {

/// Throws Aborted, naming `call`, unless `code` is cudaSuccess.
void check(cudaError_t code, const char* call);

int count_gpus();
cudaDeviceProp properties_of(int index);

/// How long a rank that has failed waits for its device.
inline constexpr Duration kPatience = std::chrono::seconds(2);

class Event;

enum class Timing { Off, On };

/// This rank's one GPU, and a pool of events on it. Thread-safe.
class Device : public std::enable_shared_from_this<Device> {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  /// The first call chooses the GPU. Throws InvalidArgument for another one after that, without
  /// touching it.
  void bind(int index);

  /// -1 until it is bound.
  int index() const { return index_; }

  /// Once it is bound, and only for the engine's driver. CUDA is asked once.
  const Uuid& uuid();

  /// Makes it the calling thread's device, before any other CUDA call. The device before is never
  /// restored, since on a new thread that would create a context on GPU 0.
  void select() const { check(try_select(), "cudaSetDevice"); }
  cudaError_t try_select() const;

  /// The device must be selected.
  std::shared_ptr<Event> record(cudaStream_t stream, Timing timing = Timing::Off);

 private:
  friend class Event;

  struct Pool {
    std::vector<cudaEvent_t> idle;
    std::size_t made = 0;
  };

  cudaEvent_t borrow(Timing timing);
  void give_back(cudaEvent_t event, Timing timing);

  std::atomic<int> index_ = -1;
  std::optional<Uuid> uuid_;
  std::mutex mutex_;
  std::array<Pool, 2> pools_;  // By Timing.
};

/// A recorded event, which goes back to the pool without a call of CUDA, so any thread may drop it.
/// Waits that were queued keep their snapshot of it.
class Event final : public Fence {
 public:
  Event(std::shared_ptr<Device> device, Timing timing)
      : device_(std::move(device)), timing_(timing), event_(device_->borrow(timing)) {}
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event() override { device_->give_back(event_, timing_); }

  void order(void* stream) override;

  /// The device must be selected for these two.
  bool has_passed() const;
  /// By the device's clock. Both events must be timed, and have passed.
  Duration since(const Event& earlier) const;

 private:
  friend class Device;
  std::shared_ptr<Device> device_;
  Timing timing_;
  cudaEvent_t event_;
};

}  // namespace halay::cuda
