#pragma once

#include "torch_ops/optimizer/step/averager.h"

namespace halay::detail {

/// An Averager on whichever runtime is the process-wide one. Each new runtime gets a new Averager,
/// and the gradients are dropped, so only the options and a LowRankState pass from one job to the
/// next.
class LastingAverager {
 public:
  /// `optimizer` must outlive it. Needs a running runtime.
  LastingAverager(LocalOptimizer& optimizer, const OptimizerOptions& options,
                  Codec codec = nullptr);
  LastingAverager(const LastingAverager&) = delete;
  LastingAverager& operator=(const LastingAverager&) = delete;
  ~LastingAverager();

  /// These are the Averager's. Those that involve other ranks throw InvalidUsage if the options
  /// name a process set of an earlier job.
  void forget();
  void set_passes(std::optional<int> passes);
  std::uint64_t last_arrival() { return current().last_arrival(); }
  void synchronize(bool again) { current().synchronize(again); }
  at::Tensor step(const Averager::Update& update, const Averager::Closure& closure);
  at::Tensor step_without_synchronize(const Averager::Update& update,
                                      const Averager::Closure& closure);

  /// Null without PowerSGD.
  const std::shared_ptr<LowRankState>& low_rank() const { return settings_.low_rank; }

  /// The hook for set_after_init().
  static void renew_all(Runtime& runtime);

 private:
  void start(Runtime& runtime, Numbering numbering);
  void stop();
  Averager& current();

  LocalOptimizer& optimizer_;
  OptimizerSettings settings_;
  const Codec codec_;
  std::optional<Averager> averager_;
};

}  // namespace halay::detail
