#pragma once

#include "torch_ops/optimizer/exchange/exchange.h"
#include "torch_ops/optimizer/replicas/drift_probe.h"
#include "torch_ops/optimizer/replicas/join_sync.h"
#include "torch_ops/optimizer/replicas/replica_monitor.h"

namespace halay::detail {

/// The distributed optimizer of both languages. It runs the vote in which the ranks compare what
/// their watchers have seen, and then the exchange. DistributedOptimizer describes the members.
class Averager final : GradientWatcher::Listener {
 public:
  using Closure = std::function<at::Tensor()>;
  /// The local optimizer's step. The closure may be empty.
  using Update = std::function<at::Tensor(const Closure&)>;

  /// `optimizer` must outlive it, and `runtime` its use.
  Averager(Runtime& runtime, LocalOptimizer& optimizer, const OptimizerSettings& settings,
           Codec codec = nullptr, Numbering numbering = Numbering::AtOnce);

  /// Hooks the parameters also in a world of one, for drop_gradient() and the StepTracker.
  void watch_also_alone();

  /// The gradients are about to be cleared.
  void forget();

  void set_passes(std::optional<int> passes);

  /// The latest arrival of a gradient that has been neither averaged nor cleared since, or 0.
  std::uint64_t last_arrival();

  /// With `again`, also the gradients that have been averaged since the last step.
  void synchronize(bool again);

  at::Tensor step(const Update& update, const Closure& closure);
  at::Tensor step_without_synchronize(const Update& update, const Closure& closure);

 private:
  enum class Trigger : std::uint8_t {
    Step,
    User,  ///< A call of synchronize(). The weights may be moved for a moment, as by SAM.
    BeforeClosure,
    ClosureWithLoss,
    ClosureWithoutLoss,
  };

  bool on_pass(const GradientWatcher::Pass& pass) override;

  std::span<Parameter> updated_parameters();
  void observe(std::span<Parameter> parameters);
  void run(Vote& vote, std::size_t parameters) const;
  void meet_for_update();
  void exchange(Trigger trigger, bool is_only_for_update = false);
  void synchronize(Trigger trigger, bool is_only_for_update = false);
  at::Tensor joint_loss(const at::Tensor& loss) const;
  void require_synchronized();
  at::Tensor step_sharded(const Update& update, const Closure& closure, bool synchronizes);
  std::optional<Error> refusal(std::span<const Parameter> parameters) const;
  void note_step(bool was_used = false);
  at::Tensor run_update(const std::function<at::Tensor()>& update);
  void end_exchange_alone(bool has_stepped);
  at::Tensor step_alone(const Update& update, const Closure& closure);
  double copies() const;
  void describe_in_timeline(std::span<const Parameter> parameters) const;

  OptimizerContext context_;
  const LocalOptimizer& optimizer_;
  const bool alone_;
  const std::unique_ptr<Exchange> exchange_;
  const std::uint64_t checksum_;   // Of the options, for the other ranks.
  const std::uint64_t reduction_;  // See GradientWatcher::Options.
  ReplicaMonitor monitor_;
  DriftProbe probe_;
  ParameterList parameters_;  // Last of what hooks use, since its destructor stops the hooks.
  std::optional<JoinSync> join_sync_;

  bool watches_alone_ = false;
  bool averaged_ = false;         // Since the last step() or zero_grad().
  bool all_have_losses_ = false;  // At the last vote.
  int voters_;
  std::size_t vote_size_ = 0;                        // Of the last vote.
  std::optional<std::uint64_t> structure_;           // At the last vote.
  std::pair<std::uint64_t, std::size_t> absence_{};  // The joins and the absent ranks then.
};

}  // namespace halay::detail
