#include "launcher/output/async_writer.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "launcher/base/failure.h"
#include "support/thread.h"

namespace halay::launcher {

AsyncWriter::AsyncWriter() : progress_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  if (!progress_) throw Failure(EXIT_FAILURE, "cannot open a file: " + system_reason());
  thread_ = std::thread([this] { run(); });
}

AsyncWriter::~AsyncWriter() {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void AsyncWriter::write(Stream stream, std::string_view bytes) {
  constexpr std::size_t kLongestPiece = std::size_t{64} << 10;
  const std::scoped_lock lock(mutex_);
  if (queue_.empty() || queue_.back().first != stream ||
      queue_.back().second.size() > kLongestPiece)
    queue_.emplace_back(stream, "");
  queue_.back().second += bytes;
  queued_ += bytes.size();
  changed_.notify_all();
}

void AsyncWriter::run() {
  enter_background_thread("halay-output");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closed_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto [stream, bytes] = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    const bool is_written = write_all(stream == Stream::Out ? STDOUT_FILENO : STDERR_FILENO, bytes);
    if (!is_written && (error_ == 0 || errno == EPIPE)) error_ = errno;
    queued_ -= bytes.size();
    eventfd_write(progress_.get(), 1);
    lock.lock();
  }
}

}  // namespace halay::launcher
