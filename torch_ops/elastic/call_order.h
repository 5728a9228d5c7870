#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>

namespace halay::detail {

/// Brings a newcomer to the call of run() that the job is in. Its program starts from the top, or
/// from a checkpoint, so counting its calls would not tell.
class CallOrder {
 public:
  /// This process's.
  static CallOrder& get();

  /// At the start of each call. Throws InvalidArgument if the position has not risen.
  void begin(std::optional<std::int64_t> position, std::string function);

  /// A collective, before each sync. After a skipped call, the others are past it.
  void learn_place_of_job();

  /// Whether this is a newcomer that has to skip its call. Throws InvalidUsage on one that cannot
  /// reach the job's call.
  bool skip_if_behind();

  /// The same on all ranks: the last position that was given, and the calls without one since.
  std::pair<std::int64_t, std::int64_t> call() const { return call_; }

  /// It has skipped its last call, so the others are waiting in their sync.
  bool has_skipped() const { return has_skipped_; }

  /// From standby until its first sync has ended.
  bool is_newcomer() const { return is_newcomer_; }
  void note_resumed() { is_newcomer_ = false; }

 private:
  struct Place {
    std::optional<std::int64_t> position;
    std::string function;
    bool is_first = true;
  };

  Place own_, of_job_;
  std::pair<std::int64_t, std::int64_t> call_{std::numeric_limits<std::int64_t>::min(), 0};
  bool has_begun_ = false;
  bool is_newcomer_ = false;
  bool has_skipped_ = false;
  bool stands_still_ = false;  // Only the job's state would have raised its position.
};

}  // namespace halay::detail
