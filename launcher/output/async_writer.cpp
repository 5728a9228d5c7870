#include "launcher/output/async_writer.h"
#include "launcher/base/descriptor.h"
#include "launcher/base/failure.h"

#include <unistd.h>

namespace halay::launcher {

void AsyncWriter::write(Stream stream, std::string_view bytes) {
  constexpr std::size_t kMostQueued = std::size_t{256} << 20;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return queued_ < kMostQueued; });
  queue_.emplace_back(stream, bytes);
  queued_ += bytes.size();
  changed_.notify_all();
}

std::string AsyncWriter::close() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
  return problem_;
}

void AsyncWriter::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closed_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto [stream, bytes] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    if (!write_all(stream == Stream::Out ? STDOUT_FILENO : STDERR_FILENO, bytes))
      problem_ = system_reason();
    lock.lock();
    queued_ -= bytes.size();
    changed_.notify_all();
  }
}

}  // namespace halay::launcher
