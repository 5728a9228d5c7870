#pragma once

#include <span>

#include "runtime/collectives/operation.h"
#include "runtime/core/tree.h"
#include "timeline/record/recorder.h"

namespace halay {

/// The barrier with which ranks start and stop a timeline. It is not recorded.
inline constexpr std::string_view kTimelineOp = "halay.timeline";

/// What the timeline says about ops and batches. Only the engine's driver calls it.
class Tracer {
 public:
  /// `rank` is that in `tree`, which must outlive this.
  Tracer(timeline::Recorder& recorder, const Tree& tree, int rank)
      : recorder_(recorder), tree_(tree), rank_(tree.in_job(rank)) {}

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

  /// Before a send or a receive is recorded. It has waited for its peer until the two were paired.
  void end_pair(Operation& operation) const;

  /// Before a back end gets the batch.
  void start(Batch& batch, std::span<const OpTensor> tensors);

  /// A batch whose results are there, and its ops.
  void finish(const Batch& batch, std::string_view backend, std::span<const OpTensor> tensors);

  /// An op that ended outside a batch: a barrier, an empty tensor, a send, a receive or, if given,
  /// an error.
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
  int count_hosts(const Group& members) const;

  timeline::Recorder& recorder_;
  const Tree& tree_;
  int rank_;  // In the job.
  Bytes bytes_, counted_;
};

/// A caller's wait from `begin` until now, for an op that is complete. Thread-safe.
void record_wait(timeline::Recorder& recorder, const Operation& operation, Clock::time_point begin);

/// For an op with a future, which has just become complete: backward's wait for it, if there is
/// one. Thread-safe.
void record_future_wait(timeline::Recorder& recorder, const Operation& operation);

}  // namespace halay
