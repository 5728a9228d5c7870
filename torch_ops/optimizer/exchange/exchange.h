#pragma once

#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/exchange/division.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// What all ranks know after a vote.
struct VoteResult {
  std::span<Parameter> parameters;
  bool restructured;     ///< Some rank's parameters are not those of the last vote, or it had none.
  bool has_new_absence;  ///< Some rank has joined since the last vote.
  bool is_refused;       ///< The step ends in an error, so no gradient may be written.
  bool is_only_for_update;  ///< The update follows at once, and no user's code sees the result.
};

/// A way to combine the work of all ranks. Unless a member says otherwise, all ranks call it, after
/// the same vote, and nothing interrupts it.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Equal for exchanges that can share a parameter.
  virtual std::string_view kind() const = 0;

  /// Whether it may have read a gradient before the vote, so that an edit would be lost.
  virtual bool sends_early() const { return false; }

  /// On this rank alone. See GradientWatcher::Listener.
  virtual bool on_pass(const GradientWatcher::Pass& /*pass*/) { return false; }

  /// On this rank alone: a step has used the last results, or they are about to be cleared.
  virtual void note_use_of_results() {}

  /// Before the vote, it may add to the parameters' own status, and then words of its own.
  virtual void note_stale(std::span<Parameter> /*parameters*/) {}
  virtual void add_to(Vote& /*vote*/) {}

  /// Takes its words from the vote, and writes the result into each gradient that is due.
  virtual void reduce(const VoteResult& voted, Vote& vote) = 0;

  /// Whether the last reduce() has kept its result for combine(), and has written no gradient.
  virtual bool has_scattered() const { return false; }

  /// Whether it combines updates instead of gradients. Then reduce() changes nothing.
  virtual bool combines_steps() const { return false; }

  /// Runs the step, if it combines_steps() or is sharded.
  virtual at::Tensor combine(std::span<const Parameter> /*parameters*/,
                             const std::function<at::Tensor()>& step) {
    return step();
  }
};

/// A user's own compression: gives what to send for a dense gradient, and the function that turns
/// the reduced tensor into the result.
using Decoder = std::function<at::Tensor(const at::Tensor&)>;
using Codec = std::function<std::pair<at::Tensor, Decoder>(const at::Tensor&)>;

/// The arguments must outlive these. While there are `targets`, each rank gets only its share of
/// each result, in those. They may change only for a vote that is `restructured`, apart from new
/// ones.
std::unique_ptr<Exchange> make_allreduce_exchange(const OptimizerContext& context,
                                                  const GradientShares* targets = nullptr);
std::unique_ptr<Exchange> make_adasum_exchange(const OptimizerContext& context);
std::unique_ptr<Exchange> make_codec_exchange(const OptimizerContext& context, Codec codec);

}  // namespace halay::detail
