#pragma once

#include <ATen/core/Dict.h>
#include <c10/core/Stream.h>

#include <map>
#include <mutex>

#include "torch_ops/optimizer/core/exposed.h"
#include "torch_ops/optimizer/low_rank/loss_scale.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// What PowerSGD keeps between the steps of one optimizer. It outlasts a runtime.
///
/// The method is linear, so only the reduction of all ranks' errors affects any result. That is
/// what a checkpoint holds, and any number of ranks can take it up. The errors of only some ranks
/// are worse than none, since they may be large and cancel in the sum. So all are dropped together.
class LowRankState {
 public:
  /// "step", "scaled", and "error.N" and "factor.N" for the matrix of the optimizer's Nth
  /// parameter.
  using Checkpoint = std::map<std::string, at::Tensor>;

  struct Memory {
    at::Tensor error;   ///< What the factors have missed of this rank's gradients, unscaled.
    at::Tensor factor;  ///< The last right factor, with orthonormal columns.
  };
  using Memories = std::map<std::size_t, Memory>;  ///< By the parameter's position.

  explicit LowRankState(const PowerSgdOptions& options) : warm_up_steps_(options.warm_up_steps) {}

  /// Reads the other ranks' errors, without their help. If they are gone, it warns and leaves the
  /// errors out. `parameters` are those that the optimizer has now.
  Checkpoint save(std::span<const at::Tensor> parameters) const;

  /// Takes effect at the next vote, since other ranks may be saving now. Throws InvalidArgument.
  void load(const Checkpoint& checkpoint);

  /// All members call it. Unless the root has loaded a checkpoint, each keeps its own errors.
  void broadcast(Runtime& runtime, int root, const BroadcastOptions& options);

  /// See LossScale.
  void set_loss_scale(const at::Tensor& scalar, bool is_in_own_gradients);
  void reveal_loss_scale(const at::Tensor& scalar);
  bool was_scaled() const;

  /// For the optimizer's first runtime, and for each later one.
  void begin(const OptimizerContext& context);

  /// The exchange holds this while it uses the members below. So a rank that has finished a step
  /// reads from the others only what that step has left.
  std::timed_mutex& mutex() const { return shared_->mutex; }

  Memories& memories() { return shared_->memories; }
  const LossScale& loss_scale() const { return loss_scale_; }
  bool is_warm() const { return steps_ >= warm_up_steps_; }
  void count_step() { steps_ = std::min(steps_ + 1, warm_up_steps_); }

  /// Whether anything but the exchange has changed it since the last vote.
  bool has_changed() const { return has_changed_; }

  /// The errors have been written on that device's current stream.
  void note_stream(at::Device device);

  /// Parameters may have been added or removed anywhere in the list.
  void follow(std::span<const Parameter> parameters);

  /// This rank is about to vote.
  std::uint64_t flags(const OptimizerContext& context);

  struct Settled {
    bool has_changed;  ///< On any rank.
    at::Tensor loss_scale;
  };

  /// All ranks that have voted call it, with the OR of their flags.
  Settled settle(const OptimizerContext& context, std::uint64_t flags, std::span<const int> absent,
                 bool has_new_gradients);

 private:
  // What the other ranks may read, also after this object is gone.
  struct Shared {
    std::string answer(std::string_view question);

    std::timed_mutex mutex;
    Memories memories;
    std::optional<c10::Stream> stream;
  };

  Checkpoint checkpoint_of(const Memories& memories) const;
  at::Tensor reduce_error(const std::string& question, const Memory& own) const;
  Memories at_positions_of(std::span<const std::shared_ptr<GradientWatcher>> watchers,
                           Memories memories) const;
  void keep_errors(std::int64_t roots_loads);
  void scale_errors(double factor);
  void expose();
  bool misses_peers() const { return std::ssize(peers_) + 1 < context_->ranks; }

  const std::int64_t warm_up_steps_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::int64_t steps_ = 0;  // Of the warm-up.
  std::optional<Memories> loaded_;
  std::int64_t loads_ = 0;  // That have taken effect.
  LossScale loss_scale_;
  bool has_changed_ = false;
  bool is_voting_ = false;
  std::vector<std::shared_ptr<GradientWatcher>> watchers_;  // Of the parameters at the last vote.

  // Empty on a rank that is alone. A copy, whose names stay the same on a rank that misses votes.
  std::optional<OptimizerContext> context_;
  int divisor_ = 1;  // Of the reduction.
  std::optional<Exposed> exposed_;
  std::vector<int> peers_;   // The other ranks that `exposed_` reaches.
  std::uint64_t joins_ = 0;  // At the last vote.
};

/// Throws InvalidArgument. No commit could keep the error of a rank that is lost.
[[noreturn]] void refuse_elastic_low_rank();

/// For archives and pickles.
c10::IValue to_ivalue(const LowRankState::Checkpoint& checkpoint);
LowRankState::Checkpoint to_checkpoint(const c10::IValue& value);

}  // namespace halay::detail
