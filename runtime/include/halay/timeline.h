#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace halay {

struct TimelineOptions {
  /// The size at which the file stops growing, at least 4,096. By default that of the settings.
  std::optional<std::size_t> max_bytes{};
};

/// Records all ranks in a file on rank 0's host, which it replaces. Ends a timeline that is
/// running. All ranks that have not joined must call it, and the lowest one's arguments count. All
/// throw InvalidArgument if the file cannot be written, and the job can go on.
void start_timeline(const std::string& path, const TimelineOptions& options = {});

/// Ends the timeline, if there is one, and returns when its file is complete. All ranks that have
/// not joined must call it. A shutdown does the same.
void stop_timeline();

/// Ends a training step in the timeline, for a loop without a DistributedOptimizer. Involves no
/// other rank.
void mark_step();

/// Shows its own lifetime in the timeline, if one runs throughout. It works on any thread, also
/// before init(), and involves no other rank. halay-report takes one named "epoch" for an epoch.
class Span {
 public:
  /// A name is cut after 4,096 bytes.
  explicit Span(std::string_view name);
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() { end(); }

  /// Ends it early. Only the first call counts.
  void end();

 private:
  std::optional<std::string> name_;
  std::chrono::steady_clock::time_point begin_;
  std::int64_t steps_ = 0;
  std::int64_t changes_ = 0;
};

}  // namespace halay
