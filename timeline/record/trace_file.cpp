#include "timeline/record/trace_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <tuple>
#include <utility>

#include "support/thread.h"

namespace halay::timeline {
namespace {

constexpr std::string_view kClosing = "\n]\n";

bool lock_soon(int descriptor) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
  while (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK || std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

void replace_closing(int descriptor, const std::string& text) {
  const off_t end = lseek(descriptor, -std::ssize(kClosing), SEEK_END);
  std::string last(kClosing.size(), '\0');
  if (end <= 1 || pread(descriptor, last.data(), last.size(), end) < 0 || last != kClosing) return;
  if (pwrite(descriptor, text.data(), text.size(), end) == std::ssize(text)) return;
  // The disk is full, and the file must stay valid.
  if (ftruncate(descriptor, end + std::ssize(kClosing)) != 0) return;
  std::ignore = pwrite(descriptor, kClosing.data(), kClosing.size(), end);
}

}  // namespace

TraceFile::TraceFile(const std::string& path, std::function<void(const std::string&)> on_error)
    // Without O_NONBLOCK, a named pipe would hang here rather than be refused.
    : descriptor_(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666)),
      on_error_(std::move(on_error)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  if (!write_at_end(std::string("[").append(kClosing))) {
    const int error = errno;
    close(descriptor_);
    throw std::system_error(error, std::generic_category());
  }
  end_ = 1;
  flock(descriptor_, LOCK_EX | LOCK_NB);  // Only append_to_finished_trace() needs it.
  writer_ = std::thread([this] { write_until_closed(); });
}

TraceFile::~TraceFile() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  writer_.join();
  flock(descriptor_, LOCK_UN);  // The child of a fork may keep the descriptor open.
  close(descriptor_);
}

void TraceFile::append(std::string_view lines) {
  if (lines.empty()) return;
  {
    const std::scoped_lock lock(mutex_);
    queued_ += lines;
  }
  changed_.notify_one();
}

void TraceFile::write_until_closed() {
  enter_background_thread("halay-timeline");
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closing_ || !queued_.empty(); });
    if (queued_.empty()) return;
    std::string lines = std::exchange(queued_, {});
    lock.unlock();
    if (!failed_) write(std::move(lines));
    lock.lock();
  }
}

void TraceFile::write(std::string lines) {
  if (end_ == 1) lines.erase(0, 1);  // The first event has no comma before it.
  const std::size_t size = lines.size();
  if (write_at_end(lines.append(kClosing))) {
    end_ += size;
    return;
  }
  failed_ = true;
  const std::string reason = std::generic_category().message(errno);
  const bool mended = ftruncate(descriptor_, static_cast<off_t>(end_ + kClosing.size())) == 0 &&
                      write_at_end(kClosing);
  on_error_(mended ? reason : reason + ", and its last line is cut short");
}

bool TraceFile::write_at_end(std::string_view bytes) const {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = pwrite(descriptor_, bytes.data() + done, bytes.size() - done,
                                 static_cast<off_t>(end_ + done));
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  return true;
}

void append_to_finished_trace(const std::string& path, std::string_view lines) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return;
  if (lock_soon(descriptor)) replace_closing(descriptor, std::string(lines).append(kClosing));
  close(descriptor);
}

}  // namespace halay::timeline
