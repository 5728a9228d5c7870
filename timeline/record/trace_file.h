#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

namespace halay::timeline {

/// Merges the lines of any number of Recorders into one JSON array. A thread of its own does the
/// writing, and every write ends with the closing bracket, so a killed job leaves a valid file.
class TraceFile {
 public:
  /// Replaces the file, or throws std::system_error. If a write fails, `on_error` gets the reason,
  /// once and on the writing thread, and the file keeps what it had.
  TraceFile(const std::string& path, std::function<void(const std::string&)> on_error);
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  /// Writes what is left.
  ~TraceFile();

  /// Never waits for the disk.
  void append(std::string_view lines);

 private:
  void write_until_closed();
  void write(std::string lines);
  bool write_at_end(std::string_view bytes) const;

  int descriptor_;
  std::function<void(const std::string&)> on_error_;
  std::size_t end_ = 0;  // Where the closing bracket's line starts. Only the writer uses these two.
  bool failed_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string queued_;
  bool closing_ = false;
  std::thread writer_;
};

/// Adds a recorder's lines to the file of a TraceFile, from any process of its host. It waits up to
/// 2 s for that object's end, and does nothing if the file is still open, gone or not whole.
void append_to_finished_trace(const std::string& path, std::string_view lines);

}  // namespace halay::timeline
