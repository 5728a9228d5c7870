// Each rank updates its share of the weights, and the ranks then gather them.
//
// If nothing but the update needs the reduced gradients, each rank gets only its share of them,
// and `grad()` stays this rank's own. Otherwise they are averaged as without sharding.

#include "torch_ops/optimizer/shard/sharded_exchange.h"

#include <ATen/core/grad_mode.h>
#include <halay/hooks.h>

#include <deque>

#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/optimizer/exchange/share_op.h"
#include "torch_ops/optimizer/shard/share_table.h"

namespace halay::detail {
namespace {

// While it lives, the parameter is only this rank's share, with that share of the gradient. One of
// which this rank has no part has no gradient. So the optimizer needs to know nothing of shares.
class Narrowing {
 public:
  Narrowing(at::Tensor parameter, const Division& division, at::Tensor gradient)
      : parameter_(std::move(parameter)), division_(division), data_(parameter_.variable_data()) {
    ordered_ = division.in_order(data_, data_.scalar_type());
    changes_data_ = division.is_mine() && (division.is_split() || !ordered_.is_same(data_));
    if (changes_data_) parameter_.set_data(division.share_of(ordered_, division.own));
    own_gradient_ = std::exchange(parameter_.mutable_grad(), std::move(gradient));
  }
  Narrowing(const Narrowing&) = delete;
  Narrowing& operator=(const Narrowing&) = delete;
  ~Narrowing() {  // NOLINT(bugprone-exception-escape): set_data() has taken the like before.
    if (changes_data_) parameter_.set_data(data_);
    parameter_.mutable_grad() = std::move(own_gradient_);
  }

  void add_to(ShareOps& gather, const std::string& name) const {
    gather.op_for(ordered_).add_weights(name, ordered_, division_);
  }

  void take_gathered() const {
    if (!ordered_.is_same(data_)) data_.copy_(ordered_);
    if (!parameter_.is_inference()) parameter_.unsafeGetTensorImpl()->bump_version();
  }

 private:
  at::Tensor parameter_;
  const Division& division_;
  at::Tensor data_;
  at::Tensor ordered_;  // `data_`, or a copy in the division's order.
  at::Tensor own_gradient_;
  bool changes_data_;
};

class ShardedExchange final : public Exchange {
 public:
  ShardedExchange(const OptimizerContext& context, LocalOptimizer& optimizer)
      : context_(context),
        optimizer_(optimizer),
        state_(optimizer.shardable_state()),
        table_(context, optimizer, state_),
        gradients_(make_allreduce_exchange(context, &targets_)) {}

  std::string_view kind() const override { return "sharded"; }
  bool sends_early() const override { return true; }
  bool on_pass(const GradientWatcher::Pass& pass) override { return gradients_->on_pass(pass); }
  void note_stale(std::span<Parameter> parameters) override { gradients_->note_stale(parameters); }
  void add_to(Vote& vote) override { gradients_->add_to(vote); }
  bool has_scattered() const override { return has_scattered_; }

  void reduce(const VoteResult& voted, Vote& vote) override {
    VoteResult passed = voted;
    has_scattered_ = false;
    FirstError error;
    const auto is_due = [](const Parameter& each) { return each.status.is_due(); };
    if (!voted.is_refused && std::ranges::any_of(voted.parameters, is_due)) {
      error.attempt([&] { passed.restructured |= choose_targets(voted, vote); });
    }
    passed.is_refused |= static_cast<bool>(error);
    // A refused step lays out nothing, so the next has to.
    needs_layout_ |= passed.restructured;
    passed.restructured = needs_layout_;
    needs_layout_ &= passed.is_refused;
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
      std::vector<bool> wants;
      for (const Parameter& each : parameters) wants.push_back(each.gradient().defined());
      if (!table_.prepare(parameters, wants)) return step();
    }

    // The other ranks wait for this one's share, even if its update throws.
    const Uninterruptible uninterruptible;
    std::deque<Narrowing> narrowings;
    ShareOps gather(context_, Call(Collective::AllgatherBlocks,
                                   AllreduceOptions{.name = "optimizer.weights",
                                                    .process_set = context_.set()}));
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!table_.is_updated(i)) continue;
      const at::NoGradGuard no_grad;
      const Parameter& parameter = parameters[i];
      GradientShare& share = *table_.share(i)->gradient();
      narrowings
          .emplace_back(parameter.value(), share.division,
                        gradient_for_update(parameter, share, is_scattered))
          .add_to(gather, parameter.name);
    }
    if (narrowings.empty()) return step();
    FirstError error;
    at::Tensor loss;
    error.attempt([&] { loss = step(); });
    error.attempt([&] { table_.finish(parameters); });
    error.attempt([&] { gather.run(); });
    const at::NoGradGuard no_grad;
    for (const Narrowing& each : narrowings) each.take_gathered();
    error.rethrow();
    return loss;
  }

 private:
  // A sparse gradient is smaller whole. Whole tensors would leave most ranks idle in each bucket.
  bool can_scatter(const VoteResult& voted, const Vote& vote) const {
    const auto is_sparse = [](const Parameter& each) {
      return each.status.is_due() && !each.status.has(GradientStatus::kDense);
    };
    return voted.is_only_for_update && vote.absent().empty() && state_.is_elementwise() &&
           std::ranges::none_of(voted.parameters, is_sparse);
  }

  // Returns whether the buckets have to be laid out again.
  bool choose_targets(const VoteResult& voted, const Vote& vote) {
    const bool scattered_before = !targets_.empty();
    GradientShares targets;
    if (can_scatter(voted, vote)) {
      std::vector<bool> wants;
      for (const Parameter& each : voted.parameters) wants.push_back(each.status.is_due());
      has_scattered_ = table_.prepare(voted.parameters, wants);
    }
    for (std::size_t i = 0; has_scattered_ && i < voted.parameters.size(); ++i) {
      targets.push_back(table_.share(i) ? table_.share(i)->gradient() : nullptr);
    }
    targets_ = std::move(targets);
    return (has_scattered_ && table_.take_change()) || has_scattered_ != scattered_before;
  }

  // A copy where the gradient is whole, since some optimizers write to it.
  static at::Tensor gradient_for_update(const Parameter& parameter, GradientShare& share,
                                        bool is_scattered) {
    const Division& division = share.division;
    if (!division.is_mine()) return {};
    if (is_scattered) return share.values.to(parameter.status.dtype());
    const at::Tensor &value = parameter.value(), &gradient = parameter.gradient();
    const at::ScalarType type = (gradient.defined() ? gradient : value).scalar_type();
    const at::Tensor whole = gradient_in_order(gradient, division, type, value.device());
    return share.room(type, value.device()).copy_(division.share_of(whole, division.own));
  }

  const OptimizerContext& context_;
  const LocalOptimizer& optimizer_;
  OptimizerState& state_;
  ShareTable table_;
  GradientShares targets_;  // Empty while the gradients are averaged whole.
  std::unique_ptr<Exchange> gradients_;
  bool has_scattered_ = false;  // At the last vote, and no update has used the result yet.
  bool needs_layout_ = false;
};

}  // namespace

std::unique_ptr<Exchange> make_sharded_exchange(const OptimizerContext& context,
                                                LocalOptimizer& optimizer) {
  return std::make_unique<ShardedExchange>(context, optimizer);
}

}  // namespace halay::detail
