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
    const LossScale& scale = state_.loss_scale();
    matrix.project(pass.parameter.grad(), pass.revision, scale.if_used(scale.was_used()));
    allreduce_->on_pass({pass.watcher, matrix.proxy(), pass.name, pass.number, pass.number_before,
                         pass.is_last, pass.revision, pass.epoch});
    return true;
  }

  void note_use_of_results() override { weight_versions_.clear(); }

  void note_stale(std::span<Parameter> parameters) override {
    is_new_.assign((parameters.size() + 63) / 64, 0);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (has_new_gradient(parameters[i], i)) is_new_[i / 64] |= std::uint64_t{1} << i % 64;
    }
    const Substitution proxies(parameters, matrices_);
    allreduce_->note_stale(parameters);
  }

  void add_to(Vote& vote) override {
    const std::scoped_lock lock(state_.mutex());
    vote.add(state_.flags(context_));
    for (const std::uint64_t word : is_new_) vote.add(word);
    allreduce_->add_to(vote);
  }

  void reduce(const VoteResult& voted, Vote& vote) override {
    const std::scoped_lock lock(state_.mutex());
    const PlainArithmetic plain;
    if (voted.restructured) state_.follow(voted.parameters);
    const std::uint64_t flags = vote.take();
    for (std::uint64_t& word : is_new_) word = vote.take();
    const bool has_new_gradients = std::ranges::any_of(is_new_, std::identity());
    const auto [has_changed, loss_scale] =
        state_.settle(context_, flags, vote.absent(), has_new_gradients);
    VoteResult first_round = voted;
    first_round.restructured |= has_changed;
    if (first_round.restructured) {
      matrices_.clear();
      agree_on_shapes(voted.parameters);
    }
    // The last exact gradients stay exact if they are averaged again.
    if (has_new_gradients || first_round.restructured) is_compressing_ = state_.is_warm();
    std::vector<DueMatrix> due;
    if (is_compressing_ && !voted.is_refused) {
      first_round.restructured |= choose_matrices(voted.parameters);
      due = project(voted.parameters, loss_scale);
    }
    for (auto& [watcher, matrix] : matrices_) matrix.forget_projection();
    {
      const Substitution proxies(voted.parameters, matrices_);
      allreduce_->reduce(first_round, vote);
    }
    if (voted.is_refused) return;
    if (has_new_gradients) state_.count_step();
    weight_versions_.clear();
    for (const Parameter& each : voted.parameters)
      weight_versions_.push_back(version_of(each.value()));
    if (due.empty()) return;

    std::vector<at::Tensor> whole;
    for (const Parameter& each : voted.parameters) {
      if (is_due(each) && !matrices_.contains(each.watcher.get())) whole.push_back(each.gradient());
    }
    run_second_round(context_, due, std::move(whole), loss_scale);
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

  // The error joins only a new gradient. It would undo the clipping of a result that is averaged
  // again, and move a frozen parameter whose gradient is cleared in place.
  bool has_new_gradient(const Parameter& parameter, std::size_t position) const {
    if (parameter.own.arrival != 0) return true;
    const GradientStatus& own = parameter.own.status;
    if (!own.is_due() || own.has(GradientStatus::kUnsupported)) return false;
    // The weights show a step that has gone past the distributed optimizer.
    if (position < weight_versions_.size() &&
        weight_versions_[position] == version_of(parameter.value()))
      return false;
    return own.has(GradientStatus::kTrainable) || !own.has(GradientStatus::kDense) ||
           parameter.gradient().any().item<bool>();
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

  std::vector<DueMatrix> project(std::span<const Parameter> parameters,
                                 const at::Tensor& loss_scale) {
    std::vector<DueMatrix> due;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      const auto found = matrices_.find(parameter.watcher.get());
      if (found == matrices_.end() || !is_due(parameter)) continue;
      const std::uint64_t revision = parameter.watcher->begin_exchange(parameter.value());
      const at::Tensor& gradient = parameter.gradient();
      if (is_dense(gradient) && has_memory(gradient)) {
        // Backward may have allocated it on another stream than the one that writes the result.
        if (gradient.is_cuda()) use_on_current_stream(gradient.storage());
        separate(parameter, parameters);
      }
      if ((is_new_[i / 64] >> i % 64 & 1) == 0) found->second.set_error_aside();
      found->second.project(gradient, revision, loss_scale);
      state_.note_stream(parameter.value().device());
      due.push_back({&parameter, &found->second});
    }
    return due;
  }

  const OptimizerContext& context_;
  LowRankState& state_;
  const int rank_;
  const std::unique_ptr<Exchange> allreduce_;

  std::vector<std::uint32_t> weight_versions_;  // At the last exchange, until its results are used.
  std::vector<std::uint64_t> is_new_;  // A bit for each parameter: this rank's, then all ranks'.

  // They change only under the state's lock. All ranks that vote have the same matrices.
  std::vector<bool> has_same_shape_;
  Matrices matrices_;
  bool is_compressing_ = false;
};

}  // namespace

std::unique_ptr<Exchange> make_low_rank_exchange(const OptimizerContext& context) {
  return std::make_unique<LowRankExchange>(context);
}

}  // namespace halay::detail
