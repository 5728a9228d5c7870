#include "runtime/backends/gpu/nccl/launch_thread.h"

#include <condition_variable>
#include <deque>

#include "support/thread.h"

namespace halay::cuda {

struct LaunchThread::State {
  void run() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return !calls.empty() || stopping; });
      if (calls.empty()) return;
      const std::function<void()> call = std::move(calls.front());
      lock.unlock();
      std::exception_ptr thrown;
      try {
        call();
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      if (!error) error = thrown;
      calls.pop_front();
      if (!calls.empty()) continue;
      changed.notify_all();
      if (!stopping && on_idle) on_idle();
    }
  }

  std::function<void()> on_idle;
  std::mutex mutex;  // Guards the rest.
  std::condition_variable changed;
  std::deque<std::function<void()>> calls;  // The one that is running keeps its place.
  std::exception_ptr error;
  bool stopping = false;
};

LaunchThread::LaunchThread(std::shared_ptr<Device> device, std::function<void()> on_idle)
    : state_(std::make_shared<State>()) {
  state_->on_idle = std::move(on_idle);
  thread_ = std::thread([state = state_, device = std::move(device)] {
    enter_background_thread("halay-nccl");
    device->try_select();  // A failure shows in the first call.
    const IgnoreCaptures ignore_captures;
    state->run();
  });
}

LaunchThread::~LaunchThread() {
  std::unique_lock lock(state_->mutex);
  state_->stopping = true;
  const bool is_busy = !state_->calls.empty();
  lock.unlock();
  state_->changed.notify_all();
  if (is_busy) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void LaunchThread::post(std::function<void()> call) {
  {
    const std::scoped_lock lock(state_->mutex);
    state_->calls.push_back(std::move(call));
  }
  state_->changed.notify_all();
}

bool LaunchThread::is_idle() const {
  const std::scoped_lock lock(state_->mutex);
  if (state_->error) std::rethrow_exception(state_->error);
  return state_->calls.empty();
}

bool LaunchThread::wait(Duration limit) const {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, limit, [this] { return state_->calls.empty(); });
}

}  // namespace halay::cuda
