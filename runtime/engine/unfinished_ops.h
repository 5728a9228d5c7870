#pragma once

#include "runtime/health/health_monitor.h"
#include "runtime/tracing/tracer.h"

namespace halay {

/// What a step of the pipeline hands back. The driver deals with it outside its lock.
struct StepResults {
  Operations completed;       ///< Their waiters may go on.
  Operations retired;         ///< Their buffers are no longer in use.
  Operations spoiled;         ///< They were complete, but the device never finished them.
  std::size_t stand_ins = 0;  ///< How many ops the pipeline has made by itself.
  bool join_ended = false;
};

/// The ops that the pipeline has admitted and not yet retired.
class UnfinishedOps {
 public:
  explicit UnfinishedOps(Tracer& tracer) : tracer_(tracer) {}

  /// In no order.
  const Operations& all() const { return operations_; }

  /// This rank's join, while it is in one.
  const Operation* join() const { return join_; }

  /// `now` is on the HealthMonitor's clock.
  void admit(Operation& operation, Duration now) {
    operation.taken = now;
    operation.number = admitted_++;
    operation.position = operations_.size();
    operations_.push_back(&operation);
    if (operation.signature.collective == Collective::Join) join_ = &operation;
  }

  /// Its buffers are no longer in use.
  void retire(Operation& operation, StepResults& results) {
    results.retired.push_back(&operation);
    operations_.back()->position = operation.position;
    operations_[operation.position] = operations_.back();
    operations_.pop_back();
  }

  /// Completes and retires an op that has failed, or has no data to move.
  void end_without_data(Operation& operation, StepResults& results);

  /// Every rank has joined, so the join waits only for this rank's other ops.
  void note_all_joined() { all_joined_ = true; }

  void end_join_if_due(StepResults& results) {
    if (all_joined_ && operations_.size() == 1) end_without_data(*join_, results);
  }

  void fail_all(const Error& error, StepResults& results);

  std::uint64_t admitted() const { return admitted_; }

  /// Whether a GPU has yet to finish one of the first `count` ops that were admitted.
  bool is_on_device(std::uint64_t count) const;

  /// Also restarts the clocks of the ops that may wait for as long as they like.
  Workload survey(Duration now);

  /// Adds the ops to `state`, oldest first.
  void describe(RankState& state, Duration now) const;

 private:
  Tracer& tracer_;
  Operations operations_;
  Operation* join_ = nullptr;
  bool all_joined_ = false;
  std::uint64_t admitted_ = 0;
};

}  // namespace halay
