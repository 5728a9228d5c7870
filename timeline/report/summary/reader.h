#pragma once

// Reads a Chrome trace of any size, one event at a time.

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace halay::report {

/// What is wrong with a file, in words for the user.
struct BadFile : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The values under one key: one, or those of an array. Numbers lie between 0 and 1e18.
struct Field {
  std::string key;
  std::vector<double> numbers;
  std::vector<std::string> texts;
};

/// An object's plain values. It keeps its memory from one event to the next.
class Fields {
 public:
  const Field* find(std::string_view key) const;
  double number(std::string_view key, double otherwise = 0) const;
  std::string_view text(std::string_view key) const;

  /// Null if there are too many.
  Field* add(std::string_view key);
  void clear() { used_ = 0; }

 private:
  std::vector<Field> fields_;
  std::size_t used_ = 0;
};

struct TraceEvent {
  Fields own;  ///< With the `local` of its `id2`.
  Fields args;
};

struct ReadResult {
  enum class End { Whole, Truncated, Damaged };

  End end = End::Whole;
  std::uint64_t events = 0;
  std::uint64_t stopped_at = 0;  ///< In bytes, like the next two.
  /// Holds the start of the file's JSON, and all events up to the last point with no open span.
  std::uint64_t valid_begin = 0, valid_end = 0;
  bool wrapped = false;  ///< In {"traceEvents": ...}.
};

/// Throws BadFile if the file cannot be read, is no Chrome trace, has no event, or exceeds a limit:
/// 64 levels of nesting, and 8 MiB for an event.
ReadResult read_trace(const std::string& path, const std::function<void(const TraceEvent&)>& take);

/// Writes the sound part of a trace to another file, and closes its brackets.
void write_mended(const std::string& path, const ReadResult& reading, const std::string& target);

}  // namespace halay::report
