#pragma once

// The text of a Chrome trace's events.

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace halay::timeline {

/// A file has a new version only if a reader of the old ones would misread it. That is so for an
/// elastic job's, whose processes are workers and not ranks.
inline constexpr int kFixedFormat = 1, kElasticFormat = 2;

/// halayrun's own track in such a file. The workers' pids are below it.
inline constexpr int kLauncherPid = 999'999;

using Nanoseconds = std::chrono::nanoseconds;

/// A JSON array. Strings may be any bytes.
class List {
 public:
  void add(std::int64_t value);
  void add(std::string_view value);
  std::size_t bytes() const { return json_.size(); }

 private:
  friend class Args;
  std::string json_;
};

/// The arguments of an event. Keys are plain words, and strings may be any bytes.
class Args {
 public:
  Args& add(std::string_view key, std::int64_t value);
  Args& add(std::string_view key, std::string_view value);
  Args& add(std::string_view key, Nanoseconds value);  ///< As microseconds.
  Args& add(std::string_view key, const List& values);

 private:
  friend class Event;
  void add_key(std::string_view key);
  std::string json_;
};

/// Appends one event to `lines`, on a line that starts with ",\n". It is whole after end().
class Event {
 public:
  Event(std::string& lines, char phase, std::string_view name, int pid, int tid);

  /// `word` needs no escapes.
  Event& add(std::string_view key, std::string_view word);
  Event& add(std::string_view key, Nanoseconds time);
  /// Pairs an async event with others of its process. A plain id would reach across processes.
  Event& add_local_id(std::int64_t id);
  void end(const Args& args = {});

 private:
  std::string& lines_;
};

}  // namespace halay::timeline
