#pragma once

#include <span>

#include "runtime/collectives/operation.h"
#include "timeline/record/recorder.h"

namespace halay {

/// The barrier with which ranks start and stop a timeline. It is not recorded.
inline constexpr std::string_view kTimelineOp = "halay.timeline";

/// What the timeline says about ops and batches. Only the engine's driver calls it.
class Tracer {
 public:
  Tracer(timeline::Recorder& recorder, int rank) : recorder_(recorder), rank_(rank) {}

  bool is_on() const { return recorder_.is_on(); }

  /// Before an op is negotiated.
  void admit(Operation& operation) {
    if (operation.latest.rank >= 0) operation.latest = {};
    if (is_on()) admit_traced(operation);
  }

  /// It has been decided, or has failed before.
  void release(Operation& operation) {
    if (operation.queued_bytes != 0) bytes_.queued -= std::exchange(operation.queued_bytes, 0);
  }

  /// Before a join is recorded, whose vote is the rank that came last.
  void end_join(Operation& join) const {
    join.latest = {static_cast<int>(join.votes.front()), recorder_.timestamp(Clock::now()).count()};
  }

  /// Before a back end gets the batch.
  void start(Batch& batch, std::span<const OpTensor> tensors);

  /// A batch whose results are there, and its ops.
  void finish(const Batch& batch, std::string_view backend, std::span<const OpTensor> tensors);

  /// An op that ended without moving data: a barrier, an empty tensor or, if given, an error.
  void record(const Operation& operation, const Error* error);

  /// Records the bytes in flight, if they have changed.
  void update_counter() {
    if (bytes_ != counted_) record_counter();
  }

 private:
  struct Bytes {
    std::int64_t queued = 0;
    std::int64_t moving = 0;
    bool operator==(const Bytes&) const = default;
  };

  void admit_traced(Operation& operation);
  void record_counter();
  timeline::Args describe(const Operation& operation, std::size_t index) const;

  timeline::Recorder& recorder_;
  int rank_;
  Bytes bytes_, counted_;
};

/// A caller's wait from `begin` until now, for an op that is complete. Thread-safe.
void record_wait(timeline::Recorder& recorder, const Operation& operation, Clock::time_point begin);

}  // namespace halay
