#include "torch_ops/c10d/callback_pool.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "support/thread.h"

namespace halay::dist {
namespace {

thread_local bool runs_callbacks = false;

class CallbackPool {
 public:
  // Never destroyed, since its threads are detached. The child of a fork has none of them.
  static CallbackPool& get() {
    static CallbackPool* instance = [] {
      pthread_atfork(nullptr, nullptr, [] { instance = new CallbackPool; });
      return new CallbackPool;
    }();
    return *instance;
  }

  void post(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (idle_ == 0) add_thread();
    lock.unlock();
    changed_.notify_one();
  }

  void let_next_start() {
    const std::scoped_lock lock(mutex_);
    next_start_ = {};
    if (!tasks_.empty()) changed_.notify_all();
  }

  void stop(Duration patience) {
    std::unique_lock lock(mutex_);
    drained_.wait_for(lock, patience, [this] { return tasks_.empty() && running_ == 0; });
    is_stopped = true;
  }

  std::atomic<bool> is_stopped = false;

 private:
  static constexpr int kMostIdle = 3;
  static constexpr Duration kHeadStart = std::chrono::milliseconds(1);

  void add_thread() {
    std::thread([this] { run(); }).detach();
    ++idle_;
  }

  void run() {
    enter_background_thread("halay-callback");
    runs_callbacks = true;
    std::unique_lock lock(mutex_);
    while (idle_ <= kMostIdle) {
      if (tasks_.empty() || is_stopped) {
        changed_.wait(lock);
      } else if (running_ > 0 && Clock::now() < next_start_) {
        changed_.wait_until(lock, Clock::time_point(next_start_));
      } else {
        run_next(lock);
      }
    }
    --idle_;
    if (!tasks_.empty()) changed_.notify_one();
  }

  void run_next(std::unique_lock<std::mutex>& lock) {
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    next_start_ = Clock::now() + kHeadStart;
    ++running_;
    --idle_;
    if (!tasks_.empty()) {
      if (idle_ == 0) add_thread();
      changed_.notify_one();
    }
    lock.unlock();
    task();
    task = nullptr;  // Freeing a tensor may wait for Python's lock.
    lock.lock();
    ++idle_;
    if (--running_ == 0) drained_.notify_all();
  }

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_, drained_;
  std::deque<std::function<void()>> tasks_;
  int idle_ = 0, running_ = 0;
  Clock::time_point next_start_;
};

}  // namespace

void post_callback(std::function<void()> task) {
  CallbackPool::get().post(std::move(task));
}

bool is_callback_thread() {
  return runs_callbacks;
}

void let_next_callback_start() {
  CallbackPool::get().let_next_start();
}

void stop_callbacks(Duration patience) {
  CallbackPool::get().stop(patience);
}

bool are_callbacks_stopped() {
  return CallbackPool::get().is_stopped;
}

}  // namespace halay::dist
