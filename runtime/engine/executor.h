#pragma once

#include "runtime/collectives/fusion.h"
#include "runtime/engine/batches_in_flight.h"
#include "runtime/engine/stand_ins.h"
#include "runtime/engine/unfinished_ops.h"

namespace halay {

/// Carries out what the negotiation has decided: fuses the ops into batches, and sees those through
/// the back ends, which it owns.
class Executor {
 public:
  /// The references must outlive it. Any thread may call `wake`, when a back end can make progress.
  Executor(const Membership& membership, UnfinishedOps& unfinished, Tracer& tracer,
           const std::function<void()>& wake);

  /// Null in a build without CUDA.
  Gpu* gpu() const { return gpu_.get(); }

  /// This rank's sets, oldest first.
  const std::vector<std::unique_ptr<BackendSet>>& sets() const { return sets_; }
  void add_set(std::unique_ptr<BackendSet> backends) { sets_.push_back(std::move(backends)); }

  /// Whether a set's back ends are at rest. If so, and with `free`, they go.
  bool settle_set(int id, bool free);

  /// An op for the negotiation to describe, while this rank is in a join.
  Operation& make_stand_in() { return stand_ins_.make(); }

  void start(const Round& round, const HealthMonitor& health, StepResults& results);

  /// False if nothing could be done.
  bool progress(StepResults& results);

  bool needs_polling() const { return in_flight_.needs_polling(); }

  /// True while a batch moves through shared memory, where other ranks answer within microseconds.
  bool is_in_lockstep() const { return in_flight_.is_in_lockstep(); }

  /// Makes the rank's GPU the calling thread's, before the application's code frees a tensor.
  void enter_device() const {
    if (gpu_) gpu_->enter();
  }

  /// After a failure: stops all batches for good, and frees the CPU's back ends. Returns whether
  /// there were any batches. No batch may be started or progressed afterwards.
  bool abandon(const Error& cause, StepResults& results);

  /// Makes the back ends let go of their buffers, unless abandon() has. The ops stay as they are.
  void stop_backends();

  /// After either: a device that is stuck may still use buffers, so this must never be destroyed.
  bool is_device_stuck() const { return is_device_stuck_; }

 private:
  BackendSet* set_of(int id) const;
  bool prepare(Operation& operation, const HealthMonitor& health, StepResults& results);
  void finish_eagerly(Operation& operation, StepResults& results);

  const Membership& membership_;
  UnfinishedOps& unfinished_;
  Tracer& tracer_;
  std::unique_ptr<Gpu> gpu_;
  StandIns stand_ins_;
  std::vector<std::unique_ptr<BackendSet>> sets_;
  BatchesInFlight in_flight_;

  // These four only lend a step their room.
  Batch eager_;
  std::vector<AgreedTensor> agreed_;
  std::vector<OpTensor> launched_;
  Operations finished_;

  bool is_abandoned_ = false;
  bool is_device_stuck_ = false;
  std::vector<std::shared_ptr<void>> stuck_;  // The owners of buffers that a device may still use.
};

}  // namespace halay
