// Each rank updates its share of the weights, and the ranks then gather them.
//
// If nothing but the update needs the reduced gradients, each rank gets only its share of them,
// and `grad()` stays this rank's own. Otherwise they are averaged as without sharding.

#include "torch_ops/optimizer/shard/sharded_exchange.h"

#include <ATen/core/grad_mode.h>
#include <halay/hooks.h>

#include "support/text.h"
#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/optimizer/exchange/share_op.h"
#include "torch_ops/optimizer/shard/share_table.h"

namespace halay::detail {
namespace {

// The weights of a parameter that is updated, in the order of its division.
struct Weights {
  Weights(at::Tensor parameter, const Division& division)
      : parameter(std::move(parameter)),
        data(this->parameter.variable_data()),
        ordered(division.in_order(data, data.scalar_type())) {}

  void take_gathered() const {
    if (!ordered.is_same(data)) data.copy_(ordered);
    if (!parameter.is_inference()) parameter.unsafeGetTensorImpl()->bump_version();
  }

  at::Tensor parameter;
  at::Tensor data;
  at::Tensor ordered;  // `data`, or a copy.
};

class ShardedExchange final : public Exchange {
 public:
  ShardedExchange(const OptimizerContext& context, LocalOptimizer& optimizer)
      : context_(context),
        optimizer_(optimizer),
        state_(optimizer.shardable_state()),
        table_(context, state_),
        gradients_(make_allreduce_exchange(context, &targets_)) {}

  std::string_view kind() const override { return "sharded"; }
  bool sends_early() const override { return true; }
  bool on_pass(const GradientWatcher::Pass& pass) override { return gradients_->on_pass(pass); }
  void note_stale(std::span<Parameter> parameters) override { gradients_->note_stale(parameters); }
  bool has_scattered() const override { return has_scattered_; }

  // A rank that has joined may have missed a change of the buckets' kind.
  void add_to(Vote& vote) override {
    vote.add((targets_.empty() ? kWasWhole : kWasScattered) | (needs_layout_ ? kNeedsLayout : 0));
    gradients_->add_to(vote);
  }

  void reduce(const VoteResult& voted, Vote& vote) override {
    VoteResult passed = voted;
    const std::uint64_t flags = vote.take();
    has_scattered_ = false;
    FirstError error;
    const auto is_due = [](const Parameter& each) { return each.status.is_due(); };
    if (!voted.is_refused && std::ranges::any_of(voted.parameters, is_due)) {
      error.attempt([&] { passed.restructured |= choose_targets(voted, vote); });
    }
    passed.is_refused |= static_cast<bool>(error);
    passed.restructured |= flags != (targets_.empty() ? kWasWhole : kWasScattered);
    needs_layout_ = passed.restructured && passed.is_refused;
    error.attempt([&] { gradients_->reduce(passed, vote); });
    error.rethrow();
  }

  at::Tensor combine(std::span<const Parameter> parameters,
                     const std::function<at::Tensor()>& step) override {
    if (context_.ranks == 1 || !context_.is_member()) {
      std::vector<const at::Tensor*> listed;
      optimizer_.list_parameters(listed);
      make_whole(state_, listed);
      return step();
    }
    const bool is_scattered = std::exchange(has_scattered_, false);
    if (!is_scattered) {
      optimizer_.defer_signals();
      std::vector<bool> wants;
      for (const Parameter& each : parameters) wants.push_back(each.gradient().defined());
      if (!table_.prepare(parameters, wants)) return step();
    }

    // The other ranks wait for this one's share, even if its update throws.
    const Uninterruptible uninterruptible;
    std::vector<Weights> updated;
    std::vector<OptimizerState::StandIn> stand_ins;
    ShareOps gather(context_, Call(Collective::AllgatherBlocks,
                                   AllreduceOptions{.name = "optimizer.weights",
                                                    .process_set = context_.set()}));
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!table_.is_updated(i)) continue;
      const at::NoGradGuard no_grad;
      const Parameter& parameter = parameters[i];
      GradientShare& share = *table_.share(i)->gradient();
      const Division& division = share.division;
      const at::Tensor& ordered = updated.emplace_back(parameter.value(), division).ordered;
      gather.op_for(ordered).add_weights(concat("weights.", parameter.name, context_.suffix),
                                         ordered, division);
      if (!division.is_mine()) continue;
      stand_ins.push_back({parameter.value(), division.share_of(ordered, division.own)});
      stand_ins.back().share.mutable_grad() = gradient_for_update(parameter, share, is_scattered);
    }
    if (updated.empty()) return state_.step_on({}, step);
    FirstError error;
    at::Tensor loss;
    table_.begin();
    error.attempt([&] { loss = state_.step_on(stand_ins, step); });
    error.attempt([&] { table_.finish(parameters); });
    error.attempt([&] { gather.run(); });
    const at::NoGradGuard no_grad;
    for (const Weights& each : updated) each.take_gathered();
    error.rethrow();
    return loss;
  }

 private:
  static constexpr std::uint64_t kWasWhole = 1, kWasScattered = 2, kNeedsLayout = 4;

  // A sparse gradient is smaller whole. Whole tensors would leave most ranks idle in each bucket.
  bool can_scatter(const VoteResult& voted, const Vote& vote) const {
    const auto is_sparse = [](const Parameter& each) {
      return each.status.is_due() && !each.status.has(GradientStatus::kDense);
    };
    return voted.is_only_for_update && vote.absent().empty() && state_.is_elementwise() &&
           std::ranges::none_of(voted.parameters, is_sparse);
  }

  // Returns whether a share has been replaced.
  bool choose_targets(const VoteResult& voted, const Vote& vote) {
    GradientShares targets;
    if (can_scatter(voted, vote)) {
      optimizer_.defer_signals();
      std::vector<bool> wants;
      for (const Parameter& each : voted.parameters) wants.push_back(each.status.is_due());
      has_scattered_ = table_.prepare(voted.parameters, wants);
    }
    for (std::size_t i = 0; has_scattered_ && i < voted.parameters.size(); ++i) {
      targets.push_back(table_.share(i) ? table_.share(i)->gradient() : nullptr);
    }
    targets_ = std::move(targets);
    return has_scattered_ && table_.take_change();
  }

  // A copy where the gradient is whole, since some optimizers write to it.
  static at::Tensor gradient_for_update(const Parameter& parameter, GradientShare& share,
                                        bool is_scattered) {
    const Division& division = share.division;
    if (is_scattered) return share.values.to(parameter.status.dtype());
    const at::Tensor &value = parameter.value(), &gradient = parameter.gradient();
    const at::ScalarType type = (gradient.defined() ? gradient : value).scalar_type();
    const at::Tensor whole = gradient_in_order(gradient, division, type, value.device());
    return share.room(type, value.device()).copy_(division.share_of(whole, division.own));
  }

  const OptimizerContext& context_;
  LocalOptimizer& optimizer_;
  OptimizerState& state_;
  ShareTable table_;
  GradientShares targets_;  // Empty while the gradients are averaged whole.
  std::unique_ptr<Exchange> gradients_;
  bool has_scattered_ = false;  // At the last vote, and no update has used the result yet.
  bool needs_layout_ = false;   // A refused step lays out nothing, so the next has to.
};

}  // namespace

std::unique_ptr<Exchange> make_sharded_exchange(const OptimizerContext& context,
                                                LocalOptimizer& optimizer) {
  return std::make_unique<ShardedExchange>(context, optimizer);
}

}  // namespace halay::detail
