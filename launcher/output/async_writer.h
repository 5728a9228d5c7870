#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "launcher/output/frames.h"

namespace halay::launcher {

/// Writes to the standard streams on a thread of its own, so that a slow reader holds up neither
/// the ranks' reports nor mpirun, which would only queue the output itself.
class AsyncWriter {
 public:
  ~AsyncWriter() { close(); }

  /// Waits only while 256 MiB are queued.
  void write(Stream stream, std::string_view bytes);

  /// Waits until all is written. Returns why something could not be, or nothing.
  std::string close();

 private:
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<Stream, std::string>> queue_;
  std::size_t queued_ = 0;
  bool closed_ = false;
  std::string problem_;
  std::thread thread_{[this] { run(); }};
};

}  // namespace halay::launcher
