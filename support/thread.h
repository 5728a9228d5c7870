#pragma once

#include <pthread.h>

#include <csignal>
#include <future>
#include <thread>
#include <utility>

#include "support/clock.h"

namespace halay {

/// True on Halay's own threads.
inline thread_local bool is_background_thread = false;

/// What each of Halay's threads calls first. `name` has at most 15 characters.
inline void enter_background_thread(const char* name) {
  is_background_thread = true;
  pthread_setname_np(pthread_self(), name);
  sigset_t signals;  // The application's handlers belong on its own threads.
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

/// Work on a thread of its own. Unlike with std::async, it can be left behind unfinished.
template <typename Result>
class Task {
 public:
  template <typename Work>
  Task(const char* name, Work work) {
    std::packaged_task<Result()> task([name, work = std::move(work)]() mutable {
      enter_background_thread(name);
      Work once = std::move(work);  // So that the result does not keep what it holds.
      return once();
    });
    result_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  ~Task() {
    if (thread_.joinable()) thread_.detach();
  }

  bool is_done(Duration limit) const {
    return result_.wait_for(limit) == std::future_status::ready;
  }

  void wait() const { result_.wait(); }

  /// Waits, and returns or throws what the work did. Only once.
  Result take() {
    thread_.join();
    return result_.get();
  }

 private:
  std::future<Result> result_;
  std::thread thread_;
};

}  // namespace halay
