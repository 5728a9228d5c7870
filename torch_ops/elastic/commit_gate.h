#pragma once

#include <halay/rounds.h>

#include <cstdint>

#include "torch_ops/optimizer/watch/step_tracker.h"

namespace halay::detail {

/// Puts off a commit that falls between a backward pass and its optimizer's step, on any rank. No
/// state has the gradients, so going on from there would lose the samples that they hold. Each
/// round needs a new one.
class CommitGate {
 public:
  struct Verdict {
    bool saves = false;
    elastic::Changes changes;
  };

  /// A collective, for commit() or else for check_host_updates(). Throws InvalidUsage once it is
  /// plain that no call will fall between two steps.
  Verdict vote(bool is_commit);

 private:
  bool owes_commit_ = false;
  int missed_steps_ = 0;  // Those with a call, since the last call that fell between two steps.
  std::uint64_t starts_ = StepTracker::count_starts();  // At the last call.
};

}  // namespace halay::detail
