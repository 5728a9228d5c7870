#include "tests/gpu/emulator/stream.h"

#include <thread>
#include <utility>

#include "tests/gpu/emulator/machine.h"

namespace halay::emulator {
namespace {

struct Streams {
  std::mutex mutex;
  std::vector<Stream*> all;
};

Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

std::vector<Stream*> all_streams() {
  const std::scoped_lock lock(streams().mutex);
  return streams().all;
}

}  // namespace

void Stream::Point::wait() const {
  if (stream == nullptr) return;
  std::unique_lock lock(stream->mutex_);
  if (has_passed()) return;
  stream->awaited_.insert(queued);
  stream->has_passed_.wait(lock, [this] { return has_passed(); });
}

Stream& Stream::make(bool blocking) {
  const std::scoped_lock lock(streams().mutex);
  Stream* stream = streams().all.emplace_back(new Stream(blocking));
  std::thread(&Stream::run, stream).detach();
  return *stream;
}

Stream& Stream::legacy() {
  static Stream& stream = make(false);
  return stream;
}

Stream& Stream::of(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) return legacy();
  if (handle == cudaStreamPerThread) {
    thread_local Stream& own = make(true);
    return own;
  }
  auto* stream = reinterpret_cast<Stream*>(handle);
  require(!stream->destroyed_, "a stream is used after its destruction");
  return *stream;
}

void Stream::synchronize_all() {
  for (Stream* stream : all_streams()) stream->now().wait();
}

void Stream::destroy() {
  const std::scoped_lock lock(mutex_);
  destroyed_ = true;
  has_work_.notify_one();
}

Stream::Point Stream::queue(const char* function, std::function<void()> work) {
  require(!reserved, function, " uses a stream on which NCCL has a call in progress");
  require(!capturing, function, " is captured into a graph");
  std::vector<Point> before;
  if (blocking_) before.push_back(legacy().now());
  if (this == &legacy()) {
    for (Stream* other : all_streams()) {
      if (other->blocking_) before.push_back(other->now());
    }
  }
  std::unique_lock lock(mutex_);
  work_.emplace_back([before = std::move(before), work = std::move(work)] {
    for (const Point& point : before) point.wait();
    work();
  });
  const Point point{this, ++queued_};
  lock.unlock();
  has_work_.notify_one();
  return point;
}

Stream::Point Stream::now() {
  const std::scoped_lock lock(mutex_);
  return {this, queued_};
}

void Stream::run() {
  std::mt19937 random = make_generator();
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [this] { return !work_.empty() || destroyed_; });
    if (work_.empty()) return;
    std::function<void()> work = std::move(work_.front());
    work_.pop_front();
    lock.unlock();
    if (const unsigned draw = random() % 512; draw < 64) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % (draw == 0 ? 3000 : 200)));
    }
    std::exchange(work, nullptr)();
    lock.lock();
    if (awaited_.erase(++done_) == 0) continue;
    lock.unlock();
    has_passed_.notify_all();
    lock.lock();
  }
}

}  // namespace halay::emulator
