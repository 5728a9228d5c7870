#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "launcher/base/descriptor.h"
#include "launcher/output/chunk.h"

namespace halay::launcher {

/// Writes to the standard streams on a thread of its own, so that a slow reader holds up neither
/// the ranks' reports nor the handling of signals.
class AsyncWriter {
 public:
  /// Throws Failure.
  AsyncWriter();
  AsyncWriter(const AsyncWriter&) = delete;
  AsyncWriter& operator=(const AsyncWriter&) = delete;

  /// Waits until all is written.
  ~AsyncWriter();

  /// Never waits. The caller keeps queued() within bounds.
  void write(Stream stream, std::string_view bytes);

  /// The bytes that are not written yet.
  std::size_t queued() const { return queued_; }

  /// A file that can be read whenever something has been written.
  Descriptor& progress() { return progress_; }

  /// The errno of the first write that has failed, or 0. EPIPE replaces any other.
  int error() const { return error_; }

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<Stream, std::string>> queue_;
  bool closed_ = false;
  std::atomic<std::size_t> queued_ = 0;
  std::atomic<int> error_ = 0;
  Descriptor progress_;
  std::thread thread_;
};

}  // namespace halay::launcher
