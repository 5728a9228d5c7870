#pragma once

#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {

/// Finds replicas that part in a loop which never votes, because it steps the inner optimizer.
///
/// After 16, 64, 256 and so on backward passes without a vote, each rank offers a few weights for
/// comparison, and waits for nobody. So long accumulation, gradients that are averaged by hand, and
/// a loop of one rank alone are all left in peace. Thread-safe.
class DriftProbe {
 public:
  /// `context` must outlive it.
  explicit DriftProbe(const OptimizerContext& context) : context_(context) {}

  /// Throws Mismatch once the answer has come, if the weights differ.
  void on_pass(const GradientWatcher::Pass& pass);

  void on_vote();

 private:
  void send(const GradientWatcher::Pass& pass);
  void judge(const GradientWatcher::Pass& pass, const Handle& handle) const;

  const OptimizerContext& context_;
  std::mutex mutex_;
  int unanswered_ = 0;
  int sent_at_ = 0;  // The number of the last pass that sent, since the last vote.
  const GradientWatcher* watcher_ = nullptr;  // Whose weights are on their way.
  Handle handle_;
};

}  // namespace halay::detail
