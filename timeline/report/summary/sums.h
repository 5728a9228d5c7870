#pragma once

#include <algorithm>
#include <array>

namespace halay::report {

/// The share of a step from which a cost is worth a finding.
inline constexpr double kNotableShare = 0.15;

/// What a rank has spent. Times are microseconds, and a stage's leaves out the time blocked in it.
enum class Sum {
  Time,
  Forward,
  Backward,
  Synchronize,
  Update,
  Other,
  BeforeModel,  ///< The part of Other before a step's first forward or backward.
  Blocked,
  Waiting,       ///< The part of Blocked spent waiting for the last rank.
  Small,         ///< The part of Blocked spent on small ops of the user's own.
  SmallWaiting,  ///< The part of Small spent waiting for the last rank.
  SmallOps,
  Moving,  ///< With a batch under way.
  BusBytes,
  BulkTime,  ///< These two leave out small batches, which would only show the latency.
  BulkBytes,
  LinkTime,     ///< Like BulkTime, for batches between hosts.
  LinkBytes,    ///< The rank's share of what its host must send for them.
  LinkPayload,  ///< The size of their tensors.
  PairedOps,    ///< Sends and receives.
  Batches,
  BatchBytes,
  BatchTensors,
  GradientTime,  ///< Like Moving, for a distributed optimizer's reductions of dense gradients.
  GradientBatches,
  GradientPayload,
  GradientBytes,    ///< Of allreduces with the same traffic.
  GradientBlocked,  ///< On those and on the vote, without the waiting for the last rank.
  LateTime,         ///< Like GradientTime and GradientBytes, for batches that begin after backward.
  LateBytes,
  GatherBytes,      ///< The weights that a sharded update gathers.
  GatherBlocked,    ///< Without the waiting for the last rank.
  OwnSynchronizes,  ///< The loop's calls of synchronize(), as against those inside step().
  StepsOutside,     ///< How many steps went largely to the stage Other.
  StepsWaiting,     ///< In how many the waiting was notable.
  StepsReducing,    ///< How many had a large batch, or a collective of torch.distributed.
  C10dOps,          ///< How many collectives torch.distributed began.
  C10dOpsOutside,   ///< Those in the stage Other; for a step, 1 if it has any.
  Sampled,          ///< The time that the scheduler's figures cover. Those are the next four.
  Running,          ///< On a core, added up over the rank's threads.
  CoreWait,         ///< In a run queue, likewise.
  LongestCoreWait,  ///< Of the thread that waited longest in each sample.
  AllProcesses,     ///< What any process ran on the rank's hardware threads.
  kCount,
};

class Sums {
 public:
  double& operator[](Sum sum) { return values_[static_cast<std::size_t>(sum)]; }
  double operator[](Sum sum) const { return values_[static_cast<std::size_t>(sum)]; }

  Sums& add(const Sums& other, double factor = 1) {
    for (std::size_t i = 0; i < values_.size(); ++i) values_[i] += factor * other.values_[i];
    return *this;
  }
  Sums operator-(const Sums& other) const { return Sums(*this).add(other, -1); }
  Sums operator/(double divisor) const { return Sums().add(*this, 1 / divisor); }

  /// These three add up to the time.
  double waiting() const { return std::min((*this)[Sum::Waiting], time()); }
  double communication() const { return std::max(time() - compute() - waiting(), 0.0); }
  double compute() const {
    return std::max(time() - (*this)[Sum::Blocked] - (*this)[Sum::Synchronize], 0.0);
  }

  double time() const { return (*this)[Sum::Time]; }
  double share(double part) const { return time() > 0 ? part / time() : 0; }

  /// One of the scheduler's figures, in hardware threads.
  double load(Sum sum) const {
    return (*this)[Sum::Sampled] > 0 ? (*this)[sum] / (*this)[Sum::Sampled] : 0;
  }

  /// The share of the time in which a thread was ready to run, but had no core.
  double without_core() const { return std::min(load(Sum::LongestCoreWait), 1.0); }

  /// Of the time with a batch under way.
  double hidden() const { return std::max((*this)[Sum::Moving] - communication(), 0.0); }

 private:
  std::array<double, static_cast<std::size_t>(Sum::kCount)> values_{};
};

}  // namespace halay::report
