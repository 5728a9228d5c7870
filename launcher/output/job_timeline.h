#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "launcher/base/strings.h"
#include "runtime/elastic/protocol.h"
#include "runtime/elastic/timeline_protocol.h"
#include "support/clock.h"
#include "timeline/record/events.h"
#include "timeline/record/trace_file.h"

namespace halay::launcher {

/// Writes the timeline of an elastic job, from the messages of runtime/elastic/timeline_protocol.h
/// and halayrun's own marks.
class JobTimeline {
 public:
  /// Returns the answer for that worker, if there is one.
  std::optional<std::string> take(int worker, const std::string& message);

  /// The worker has ended.
  void forget(int worker) { shipments_.erase(worker); }

  /// Call it for each assignment that a worker gets. They tell when a round forms, and why.
  void note_assignment(int worker, const elastic::Assignment& assignment);

  /// Call it before the assignments of a round, if workers have left in order since the last.
  void note_departures(std::string text) { departures_ = std::move(text); }

  /// For the next round's mark. It replaces a survivor's report, which may have come sooner.
  void note_cause(std::string text) { failure_ = std::move(text); }

  /// A line that halayrun prints.
  void note_line(const std::string& text);

  /// Adds the job's exit code and last line, and closes the file.
  void end(int code, const std::string& text);

  /// Warnings for the user.
  StringList take_messages();

 private:
  struct Trace {
    int id = 0;
    std::string path;
    std::int64_t room = 0;
    bool from_init = false;
    bool is_full = false;
    Clock::time_point origin = Clock::now();
    std::unique_ptr<timeline::TraceFile> file = nullptr;

    void append(const std::string& lines);
    void mark(std::string_view name, const timeline::Args& args);
  };

  void end_shipment(int worker, int id, bool is_full);
  int open(const std::string& path, std::int64_t max_bytes, bool from_init);
  void warn(const std::string& text);

  std::mutex mutex_;  // Guards the next, to which the files' threads add.
  StringList messages_;

  std::map<int, std::string> shipments_;
  int traces_ = 0;
  std::optional<Trace> running_, replaced_;
  bool has_timeline_of_settings_ = false;

  int round_ = 0;
  std::map<int, int> forming_;  // The next round's workers, by rank.
  std::string failure_;         // Of the round.
  std::string departures_;
  timeline::Args round_mark_;
  std::int64_t size_ = 1;
};

}  // namespace halay::launcher
