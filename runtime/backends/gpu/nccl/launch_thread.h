#pragma once

#include <functional>
#include <thread>

#include "runtime/backends/gpu/cuda/device.h"

namespace halay::cuda {

/// A lasting thread that runs calls in order, with the rank's device selected. A call of NCCL may
/// block, as while it connects to a peer, and the engine must go on watching meanwhile. One thread
/// at a time uses this object.
class LaunchThread {
 public:
  /// `on_idle` runs on the thread whenever it has no call left, but never after the destructor.
  LaunchThread(std::shared_ptr<Device> device, std::function<void()> on_idle);
  LaunchThread(const LaunchThread&) = delete;
  LaunchThread& operator=(const LaunchThread&) = delete;

  /// A thread that is still busy is left behind, so a call must own all that it uses.
  ~LaunchThread();

  void post(std::function<void()> call);

  /// Whether all calls have returned. Throws what the first one that failed has thrown.
  bool is_idle() const;

  /// False if it is still busy after `limit`.
  bool wait(Duration limit) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace halay::cuda
