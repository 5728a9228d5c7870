#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace halay::timeline {

using Time = std::chrono::steady_clock::time_point;

/// The arguments of an event. Keys are plain words; values may be any bytes.
class Args {
 public:
  Args& add(std::string_view key, std::int64_t value);
  Args& add(std::string_view key, std::string_view value);

 private:
  friend class Recorder;
  void add_key(std::string_view key);
  std::string json_;
};

/// A named stretch of time.
struct Interval {
  std::string_view name;
  Time begin;
  Time end;
};

/// Turns one rank's events into lines of a Chrome trace, for a TraceFile on any rank. Only finished
/// spans are recorded, so any number of whole takes is a balanced trace. Not thread-safe.
class Recorder {
 public:
  /// Times count from `origin`. Events beyond `max_bytes` are dropped and counted.
  Recorder(int rank, std::string_view host, Time origin, std::size_t max_bytes);

  /// Work of the engine. Slices must not overlap.
  void slice(const Interval& interval, const Args& args);

  /// Adds a second thread, for the slices of a device. Call it once, before the first of them.
  void name_device(std::string_view name);
  void device_slice(const Interval& interval, const Args& args);

  /// A span that may overlap others, with `phases` inside it, one after another. Phases that took
  /// no time are left out.
  void span(std::string_view category, const Interval& interval, const Args& args,
            std::initializer_list<Interval> phases = {});

  /// Notes the number of dropped events in the trace, if there are any, and returns it.
  std::uint64_t note_dropped(Time now);

  /// The lines since the last call. Each starts with ",\n".
  std::string take();

  std::size_t buffered_bytes() const { return lines_.size(); }

 private:
  bool has_room();
  void open(char phase, std::string_view name) { open(phase, name, ids_); }
  void open(char phase, std::string_view name, std::string_view ids);
  void add_slice(std::string_view ids, std::string_view category, const Interval& interval,
                 const Args& args);
  void add_time(std::string_view key, std::chrono::nanoseconds time);
  void add_async(char phase, std::string_view category, std::string_view name, Time time,
                 const Args& args);
  void close(const Args& args);

  std::string ids_;  // The pid and tid fields.
  std::string device_ids_;
  Time origin_;
  std::size_t max_bytes_;
  std::size_t taken_bytes_ = 0;
  std::uint64_t spans_ = 0;
  std::uint64_t dropped_ = 0;
  std::string lines_;
};

}  // namespace halay::timeline
