// PowerSGD takes two rounds. The first is the allreduce exchange, in which the left factor of each
// large gradient takes that gradient's place. So it leaves during backward, in the same buckets as
// the small gradients, and is sent again if that was too early. Only the second changes the state.

#include "torch_ops/optimizer/low_rank/low_rank_exchange.h"

#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "torch_ops/ops/core/stream.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"
#include "torch_ops/optimizer/low_rank/second_round.h"

namespace halay::detail {
namespace {

// Whatever modes the calling thread is in.
struct PlainArithmetic {
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::NoTF32Guard full_precision;
};

class LowRankExchange final : public Exchange {
 public:
  explicit LowRankExchange(const OptimizerContext& context)
      : context_(context),
        state_(*context.low_rank),
        rank_(context.options.compression.rank),
        allreduce_(make_allreduce_exchange(context)) {
    state_.begin(context);
  }

  std::string_view kind() const override { return "low rank"; }
  bool sends_early() const override { return true; }

  bool on_pass(const GradientWatcher::Pass& pass) override {
    if (!pass.is_last) return false;
    // Waiting could deadlock, as in the allreduce exchange.
    const std::unique_lock lock(state_.mutex(), std::try_to_lock);
    // The next vote would discard what these buckets carry.
    if (!lock || state_.has_changed() || state_.is_warm() != is_compressing_) return false;
    const auto found = matrices_.find(&pass.watcher);
    if (found == matrices_.end()) return allreduce_->on_pass(pass);
    Matrix& matrix = found->second;
    if (!matrix.takes(pass.parameter.grad())) return false;
    const PlainArithmetic plain;
    matrix.project(pass.parameter.grad(), pass.revision, state_.loss_scale());
    allreduce_->on_pass({pass.watcher, matrix.proxy(), pass.name, pass.number, pass.number_before,
                         pass.is_last, pass.revision, pass.epoch});
    return true;
  }

  void note_stale(std::span<Parameter> parameters) override {
    const Substitution proxies(parameters, matrices_);
    allreduce_->note_stale(parameters);
  }

  void add_to(Vote& vote) override {
    const std::scoped_lock lock(state_.mutex());
    vote.add(state_.flags(context_));
    allreduce_->add_to(vote);
  }

  void reduce(const VoteResult& voted, Vote& vote) override {
    const std::scoped_lock lock(state_.mutex());
    const PlainArithmetic plain;
    if (voted.restructured) follow_positions(voted.parameters);
    VoteResult first_round = voted;
    first_round.restructured |= state_.settle(context_, vote.take(), vote.absent());
    if (first_round.restructured) {
      matrices_.clear();
      agree_on_shapes(voted.parameters);
    }
    is_compressing_ = state_.is_warm();
    std::vector<DueMatrix> due;
    if (is_compressing_ && !voted.is_refused) {
      first_round.restructured |= choose_matrices(voted.parameters);
      due = project(voted.parameters);
    }
    for (auto& [watcher, matrix] : matrices_) matrix.forget_projection();
    {
      const Substitution proxies(voted.parameters, matrices_);
      allreduce_->reduce(first_round, vote);
    }
    if (!voted.is_refused && std::ranges::any_of(voted.parameters, is_due)) state_.count_step();
    if (due.empty()) return;

    std::vector<at::Tensor> whole;
    for (const Parameter& each : voted.parameters) {
      if (is_due(each) && !matrices_.contains(each.watcher.get())) whole.push_back(each.gradient());
    }
    run_second_round(context_, due, std::move(whole), state_.loss_scale());
  }

 private:
  using Matrices = std::unordered_map<const GradientWatcher*, Matrix>;

  // While it lives, the parameters that are compressed show their proxies.
  class Substitution {
   public:
    Substitution(std::span<Parameter> parameters, const Matrices& matrices) {
      for (Parameter& parameter : parameters) {
        const auto found = matrices.find(parameter.watcher.get());
        if (found == matrices.end()) continue;
        originals_.push_back({&parameter, parameter.tensor, parameter.status});
        parameter.tensor = &found->second.proxy();
        if (!is_due(parameter)) continue;
        const bool is_stale = parameter.status.has(GradientStatus::kStale);
        parameter.status = GradientStatus::of(parameter.value());
        parameter.status.add(GradientStatus::kFresh | (is_stale ? GradientStatus::kStale : 0));
      }
    }
    Substitution(const Substitution&) = delete;
    Substitution& operator=(const Substitution&) = delete;
    ~Substitution() {
      for (const auto& [parameter, tensor, status] : originals_) {
        parameter->tensor = tensor;
        parameter->status = status;
      }
    }

   private:
    struct Original {
      Parameter* parameter;
      const at::Tensor* tensor;
      GradientStatus status;
    };

    std::vector<Original> originals_;
  };

  static bool is_due(const Parameter& parameter) { return parameter.status.is_due(); }

  // Parameters may have been added or removed anywhere in the list.
  void follow_positions(std::span<const Parameter> parameters) {
    std::unordered_map<std::shared_ptr<const GradientWatcher>, std::size_t> positions;
    LowRankState::Memories memories;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      positions[parameters[i].watcher] = i;
      const auto known = positions_.find(parameters[i].watcher);
      if (known == positions_.end()) continue;
      if (auto kept = state_.memories().extract(known->second)) memories[i] = kept.mapped();
    }
    if (!positions_.empty()) state_.memories() = std::move(memories);
    positions_ = std::move(positions);
  }

  // A gradient whose shape differs between ranks goes whole, so that the error shows its shapes.
  void agree_on_shapes(std::span<const Parameter> parameters) {
    MaxVote vote;
    for (const Parameter& parameter : parameters) vote.add_hash(shape_hash(parameter.value()));
    vote.run(context_.runtime, context_.op_name("optimizer.shapes"), context_.set());
    has_same_shape_.resize(parameters.size());
    for (auto&& each : has_same_shape_) each = vote.take_agreement();
  }

  // True if the choice is not that of the last step.
  bool choose_matrices(std::span<const Parameter> parameters) {
    bool differs = false;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (!is_due(parameter)) continue;
      const bool is_wanted = has_same_shape_[i] && Matrix::is_worth_compressing(parameter, rank_);
      if (const auto found = matrices_.find(parameter.watcher.get()); found != matrices_.end()) {
        if (is_wanted && found->second.dtype() == parameter.status.dtype()) continue;
        matrices_.erase(found);
        differs = true;
      }
      if (!is_wanted) continue;
      matrices_.try_emplace(parameter.watcher.get(), parameter, rank_, state_.memories()[i]);
      differs = true;
    }
    return differs;
  }

  // Gradients can share memory, as after (a.view(n) + b.view(n)).backward(), but not a result.
  static void separate(const Parameter& parameter, std::span<const Parameter> parameters) {
    const at::Tensor& gradient = parameter.gradient();
    if (gradient.use_count() == 1 && gradient.storage().use_count() == 1) return;
    const auto overlaps = [&](const Parameter& each) {
      const at::Tensor& other = each.gradient();
      if (&each == &parameter || !is_dense(other) || !has_memory(other) ||
          !gradient.is_alias_of(other))
        return false;
      return at::get_overlap_status(gradient, other) != at::MemOverlapStatus::No;
    };
    if (std::ranges::any_of(parameters, overlaps))
      parameter.value().mutable_grad() = gradient.clone();
  }

  std::vector<DueMatrix> project(std::span<const Parameter> parameters) {
    std::vector<DueMatrix> due;
    for (const Parameter& parameter : parameters) {
      const auto found = matrices_.find(parameter.watcher.get());
      if (found == matrices_.end() || !is_due(parameter)) continue;
      const std::uint64_t revision = parameter.watcher->begin_exchange(parameter.value());
      const at::Tensor& gradient = parameter.gradient();
      if (is_dense(gradient) && has_memory(gradient)) {
        // Backward may have allocated it on another stream than the one that writes the result.
        if (gradient.is_cuda()) use_on_current_stream(gradient.storage());
        separate(parameter, parameters);
      }
      found->second.project(gradient, revision, state_.loss_scale());
      state_.note_stream(parameter.value().device());
      due.push_back({&parameter, &found->second});
    }
    return due;
  }

  const OptimizerContext& context_;
  LowRankState& state_;
  const int rank_;
  const std::unique_ptr<Exchange> allreduce_;

  // They change only under the state's lock. All ranks that vote have the same matrices.
  std::unordered_map<std::shared_ptr<const GradientWatcher>, std::size_t> positions_;
  std::vector<bool> has_same_shape_;
  Matrices matrices_;
  bool is_compressing_ = false;
};

}  // namespace

std::unique_ptr<Exchange> make_low_rank_exchange(const OptimizerContext& context) {
  return std::make_unique<LowRankExchange>(context);
}

}  // namespace halay::detail
