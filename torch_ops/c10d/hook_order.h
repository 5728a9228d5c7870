#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace halay::dist {

/// Keeps the collectives of communication hooks in one order on all ranks.
///
/// A hook such as PowerSGD starts further collectives in its futures' callbacks, while backward
/// goes on to the next bucket. Which of the two calls first would differ from rank to rank. So a
/// new call waits until the futures of earlier hooks have run their callbacks. Thread-safe.
class HookOrder {
 public:
  /// Until it is dropped, wait_for() blocks.
  using Turn = std::shared_ptr<void>;

  static Turn take_turn(const std::shared_ptr<HookOrder>& order) {
    const std::scoped_lock lock(order->mutex_);
    ++order->turns_;
    return {order.get(), [order](void*) {
              const std::scoped_lock ending(order->mutex_);
              if (--order->turns_ == 0) order->changed_.notify_all();
            }};
  }

  /// Whether the calling thread runs the callbacks of a future that has a Turn.
  static inline thread_local bool is_in_turn = false;

  /// False if there is still a Turn after `limit`.
  bool wait_for(std::chrono::milliseconds limit) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, limit, [this] { return turns_ == 0; });
  }

  bool is_free() const { return turns_ == 0; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> turns_ = 0;  // Changed under the mutex.
};

}  // namespace halay::dist
