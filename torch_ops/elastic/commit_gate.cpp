#include "torch_ops/elastic/commit_gate.h"

#include <halay/runtime.h>

#include <atomic>
#include <utility>

#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {

CommitGate::Verdict CommitGate::vote(bool is_commit) {
  const elastic::Changes changes = elastic::vote();
  owes_commit_ |= is_commit;
  if (elastic::is_elastic_job() && must_wait()) return {};
  return {.saves = std::exchange(owes_commit_, false) || changes.any, .changes = changes};
}

bool CommitGate::must_wait() {
  if (!GradientWatcher::has_open_pass()) {
    waits_since_.reset();
    return false;
  }
  const std::uint64_t exchanges = GradientWatcher::count_exchanges();
  if (!waits_since_) waits_since_ = exchanges;
  if (waits_since_ == exchanges) return true;
  // A step has gone by without a call, so a better moment may never come.
  static std::atomic<bool> has_warned = false;
  if (runtime().place().rank == 0 && !has_warned.exchange(true)) {
    runtime().warn(
        "the elastic state is committed between a backward pass and its optimizer's step, so a "
        "change of ranks loses those gradients. Call commit() right after a step.");
  }
  return false;
}

}  // namespace halay::detail
