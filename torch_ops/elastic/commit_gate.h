#pragma once

#include <c10/util/FunctionRef.h>
#include <halay/rounds.h>

#include <cstdint>
#include <vector>

#include "torch_ops/optimizer/api/carried_gradients.h"

namespace halay::detail {

/// Sees to it that a commit loses no gradient, and with it no sample. It puts off a commit that
/// falls between a backward pass and its optimizer's step, on any rank. A gradient that a step may
/// or may not use goes into the commit, as CarriedGradients. Each round needs a new gate.
class CommitGate {
 public:
  /// Gives the state's parameters, in the same order on all ranks.
  using Lister = c10::function_ref<std::vector<at::Tensor>()>;

  struct Verdict {
    bool saves = false;
    elastic::Changes changes;
  };

  /// A collective, for commit() or else for check_host_updates(). Throws InvalidUsage once it is
  /// plain that no call will fall between two steps.
  Verdict vote(bool is_commit, Lister list);

  /// The state has been saved, as the last verdict has asked.
  void note_commit();

 private:
  bool has_gradient_to_keep() const;
  void carry(Lister list);

  CarriedGradients::Watchers watchers_;  // The state's, since listing them is slow.
  bool needs_listing_ = true;
  CarriedGradients::Gradients carried_;  // For the save that is under way.
  int costly_commits_ = 0;

  bool owes_commit_ = false;
  int missed_steps_ = 0;  // Those with a call, since the last call that fell between two steps.
  std::uint64_t starts_ = StepTracker::count_starts();  // At the last call.
};

}  // namespace halay::detail
