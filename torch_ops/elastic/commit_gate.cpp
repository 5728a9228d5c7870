#include "torch_ops/elastic/commit_gate.h"

#include <halay/runtime.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include "support/text.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {
namespace {

constexpr std::uint64_t kIsInStep = 1, kIsNewStep = 2, kOwesCommit = 4, kHasGradientToKeep = 8;

// With a commit every P batches and a step every K, at most the lesser of the two are missed in a
// row, unless all are.
constexpr int kMissesForWarning = 2, kMissesForError = 100;

constexpr std::int64_t kCostlyBytes = 1 << 20;
constexpr int kCostlyCommitsForWarning = 100;

std::string advice_on(const std::optional<std::string>& gradient) {
  return concat("between a backward pass and the step that uses ",
                gradient.value_or("another rank's gradients"), '.', kNewLine,
                "Call commit() right after a step. If no step is to use that gradient, clear it "
                "with zero_grad() first.");
}

void warn_once(const std::optional<std::string>& gradient) {
  static std::atomic<bool> has_warned = false;
  if (runtime().place().rank != 0 || has_warned.exchange(true)) return;
  runtime().warn("commits are put off, and a failure would go back past them, since they fall " +
                 advice_on(gradient));
}

void warn_of_cost_once(std::int64_t bytes) {
  static std::atomic<bool> has_warned = false;
  if (runtime().place().rank != 0 || has_warned.exchange(true)) return;
  runtime().warn(concat("commits are slow, since they also average ", bytes >> 20,
                        " MiB of gradients that a step might still use.", kNewLine,
                        "If none will, clear them with zero_grad() before commit(), or freeze the "
                        "parameters that do not learn."));
}

}  // namespace

// It asks about each, since that is how their watchers learn of a commit.
bool CommitGate::has_gradient_to_keep() const {
  const auto needs_keeping = [](const std::weak_ptr<GradientWatcher>& each) {
    const auto watcher = each.lock();
    return watcher && watcher->needs_keeping();
  };
  return std::ranges::count_if(watchers_, needs_keeping) > 0;
}

void CommitGate::carry(Lister list) {
  const std::vector<at::Tensor> parameters = list();
  watchers_ = CarriedGradients::watch(parameters);
  carried_ =
      CarriedGradients::gather(parameters, [](GradientWatcher& each) { return each.need(); });
  std::int64_t bytes = 0;
  for (const auto& [watcher, share] : carried_) {
    const at::Tensor values = share.values.is_sparse() ? share.values._values() : share.values;
    bytes += static_cast<std::int64_t>(values.nbytes());
  }
  if (bytes >= kCostlyBytes && ++costly_commits_ == kCostlyCommitsForWarning)
    warn_of_cost_once(bytes);
}

CommitGate::Verdict CommitGate::vote(bool is_commit, Lister list) {
  if (!elastic::is_elastic_job()) return {.saves = is_commit, .changes = elastic::vote()};
  carried_.clear();
  if (std::exchange(needs_listing_, false)) watchers_ = CarriedGradients::watch(list());
  const std::optional<std::string> gradient = GradientWatcher::find_awaiting_step();
  const std::uint64_t starts = StepTracker::count_starts();
  std::uint64_t marks = 0;
  if (gradient) marks |= kIsInStep;
  if (!gradient && has_gradient_to_keep()) marks |= kHasGradientToKeep;
  if (std::exchange(starts_, starts) != starts) marks |= kIsNewStep;
  if (is_commit || owes_commit_) marks |= kOwesCommit;
  const elastic::Changes changes = elastic::vote(marks);

  owes_commit_ = (changes.marks & kOwesCommit) != 0;
  if ((changes.marks & kIsInStep) == 0) {
    missed_steps_ = 0;
    const bool saves = std::exchange(owes_commit_, false) || changes.any;
    if (saves && (changes.marks & kHasGradientToKeep) != 0) carry(list);
    return {.saves = saves, .changes = changes};
  }
  if ((changes.marks & kIsNewStep) != 0 && (owes_commit_ || changes.any)) {
    ++missed_steps_;
    needs_listing_ = true;  // The gradient may be that of a new parameter or optimizer.
  }
  if (missed_steps_ == kMissesForWarning) warn_once(gradient);
  if (missed_steps_ < kMissesForError) return {};
  throw Error(ErrorCode::InvalidUsage,
              concat("the elastic state cannot be committed. In ", missed_steps_,
                     " steps, every commit has fallen ", advice_on(gradient)));
}

void CommitGate::note_commit() {
  elastic::note_commit();
  CarriedGradients& all = CarriedGradients::get();
  if (all.is_empty() && carried_.empty()) return;
  all.forget_closed();
  all.replace(watchers_, std::exchange(carried_, {}));
}

}  // namespace halay::detail
