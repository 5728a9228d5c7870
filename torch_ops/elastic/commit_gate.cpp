#include "torch_ops/elastic/commit_gate.h"

#include <halay/runtime.h>

#include <atomic>
#include <optional>
#include <string>
#include <utility>

#include "support/text.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {
namespace {

constexpr std::uint64_t kIsInStep = 1, kIsNewStep = 2, kOwesCommit = 4;

// With a commit every P batches and a step every K, at most the lesser of the two are missed in a
// row, unless all are.
constexpr int kMissesForWarning = 2, kMissesForError = 100;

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

}  // namespace

CommitGate::Verdict CommitGate::vote(bool is_commit) {
  if (!elastic::is_elastic_job()) return {.saves = is_commit, .changes = elastic::vote()};
  const std::optional<std::string> gradient = GradientWatcher::find_awaiting_step();
  const std::uint64_t starts = StepTracker::count_starts();
  std::uint64_t marks = 0;
  if (gradient) marks |= kIsInStep;
  if (std::exchange(starts_, starts) != starts) marks |= kIsNewStep;
  if (is_commit || owes_commit_) marks |= kOwesCommit;
  const elastic::Changes changes = elastic::vote(marks);

  owes_commit_ = (changes.marks & kOwesCommit) != 0;
  if ((changes.marks & kIsInStep) == 0) {
    missed_steps_ = 0;
    return {.saves = std::exchange(owes_commit_, false) || changes.any, .changes = changes};
  }
  if ((changes.marks & kIsNewStep) != 0 && (owes_commit_ || changes.any)) ++missed_steps_;
  if (missed_steps_ == kMissesForWarning) warn_once(gradient);
  if (missed_steps_ < kMissesForError) return {};
  throw Error(ErrorCode::InvalidUsage,
              concat("the elastic state cannot be committed. In ", missed_steps_,
                     " steps, every commit has fallen ", advice_on(gradient)));
}

}  // namespace halay::detail
