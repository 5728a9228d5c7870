#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>

namespace halay::emulator {

/// Runs its work in order on a thread of its own, after seeded random delays. So nothing orders two
/// streams but what the caller has asked for. Thread-safe, and never freed.
class Stream {
 public:
  /// The work that had been queued on a stream at some moment.
  struct Point {
    Stream* stream = nullptr;
    std::uint64_t queued = 0;

    bool has_passed() const { return stream == nullptr || stream->done_ >= queued; }
    void wait() const;
  };

  /// A `blocking` one is ordered with the legacy default stream.
  static Stream& make(bool blocking);

  /// A violation for one that was destroyed.
  static Stream& of(cudaStream_t handle);

  /// Waits for what all streams have now.
  static void synchronize_all();

  cudaStream_t handle() { return reinterpret_cast<cudaStream_t>(this); }
  void destroy();

  Point queue(const char* function, std::function<void()> work);
  Point now();

  /// While set, NCCL has yet to queue a call, and nothing else may be queued.
  std::atomic<bool> reserved = false;
  std::atomic<bool> capturing = false;

 private:
  explicit Stream(bool blocking) : blocking_(blocking) {}
  static Stream& legacy();
  void run();

  const bool blocking_;
  std::mutex mutex_;
  std::condition_variable has_work_, has_passed_;
  std::set<std::uint64_t> awaited_;  // Only these points wake the waiters, which saves switches.
  std::deque<std::function<void()>> work_;
  std::uint64_t queued_ = 0;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<bool> destroyed_ = false;
};

/// Queues `grid`, which runs all threads of a kernel. The kernel must have been loaded, since
/// CUDA's lazy loading can wait for a running NCCL kernel.
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> grid);

}  // namespace halay::emulator
