#include <c10/util/ScopeExit.h>
#include <halay/torch/optimizer.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include <bit>
#include <map>

#include "runtime/common/text.h"
#include "runtime/engine/interruption.h"
#include "timeline/stages.h"
#include "torch_ops/adasum_step.h"
#include "torch_ops/first_error.h"
#include "torch_ops/gradient_groups.h"
#include "torch_ops/parameter_list.h"

namespace halay {
namespace {

using detail::Gradient;
using detail::GradientGroups;
using timeline::InStage;
using timeline::Stage;

// Ends the names of one optimizer's ops. Optimizers of one name are numbered, since an op that an
// earlier one sent may still be waiting.
std::string suffix_for(const OptimizerOptions& options) {
  static std::mutex mutex;
  static const Runtime* counted = nullptr;
  static std::map<std::pair<int, std::string>, int> counts;
  const std::scoped_lock lock(mutex);
  if (std::exchange(counted, &runtime()) != &runtime()) counts.clear();
  const int number = ++counts[{options.process_set.id(), options.name}];
  return (options.name.empty() ? "" : '#' + options.name) +
         (number == 1 ? "" : concat('#', number));
}

// What any rank has sent, all must send, even if nobody wants the result any more.
bool is_sent_once(std::uint64_t facts) {
  constexpr std::uint64_t kDue = Gradient::kPresent | Gradient::kFresh;
  return (facts & Gradient::kSent) != 0 || (facts & kDue) == kDue;
}

bool is_sent_again(std::uint64_t facts) {
  constexpr std::uint64_t kDue = Gradient::kPresent | Gradient::kStale;
  return (facts & kDue) == kDue;
}

std::optional<double> cores_for_averaging() {
  return local_size() == size() ? std::optional(runtime().cores()) : std::nullopt;
}

std::uint64_t hash_layout(std::uint64_t hash, const at::Tensor& tensor) {
  const auto add = [&hash](auto value) {
    hash = (std::rotl(hash, 5) ^ static_cast<std::uint64_t>(value)) * 0x9e3779b97f4a7c15;
  };
  add(tensor.scalar_type());
  if (!GradientGroups::can_take(tensor)) return hash;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  add(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    add(sizes[i]);
    if (sizes[i] > 1) add(strides[i]);
  }
  return hash;
}

// Each rank votes a hash and its complement. If ranks differ in a bit, the OR has it in both.
bool all_agree(std::span<const std::uint64_t> hash_votes) {
  return (hash_votes[0] & hash_votes[1]) == 0;
}

// Shows `step` in the timeline, where it ends the training step.
at::Tensor as_update(const std::function<at::Tensor()>& closure, const auto& step) {
  if (!timeline::records_stages()) return step(closure);
  const InStage update(Stage::Update);
  const std::function<at::Tensor()> watched = [&closure] {
    const InStage outside(Stage::Other);
    return closure();
  };
  at::Tensor loss = step(closure ? watched : closure);
  timeline::end_step(timeline::StepEnd::ByOptimizer);
  return loss;
}

}  // namespace

class DistributedOptimizer::Impl {
 public:
  Impl(torch::optim::Optimizer& optimizer, const NamedTensors& named,
       const OptimizerOptions& options)
      : optimizer_(optimizer),
        recipe_(std::make_shared<detail::Recipe>(options)),
        suffix_(suffix_for(options)),
        overlap_(std::make_shared<detail::Overlap>(options.overlap_bytes, cores_for_averaging())),
        parameters_(named, suffix_, options, recipe_, overlap_),
        alone_(recipe_->ranks == 1 || !options.process_set.included()),
        wants_check_(options.check_replicas) {
    if (!alone_) parameters_.update(optimizer_);
  }

  torch::optim::Optimizer& optimizer() const { return optimizer_; }

  void zero_grad(bool set_to_none) {
    for (const auto& gradient : gradients()) gradient->forget();
    optimizer_.zero_grad(set_to_none);
    averaged_ = false;
  }

  void set_passes(std::optional<int> passes) {
    recipe_->set_passes(passes);
    for (const auto& gradient : gradients()) gradient->expect_passes(passes);
  }

  // With `again`, also the gradients that have been averaged since the last step.
  void synchronize(bool again) {
    if (alone_ || recipe_->reduction.op == Adasum) return;
    const InStage stage(Stage::Synchronize);
    if (again) note_step();
    overlap_->on_synchronize();
    const Vote vote = compare_facts();
    const Uninterruptible all_are_here;
    const std::vector<std::uint64_t>& facts = vote.facts;
    const auto edited =
        std::ranges::find_if(facts, [](auto f) { return (f & Gradient::kEdited) != 0; });
    const bool usable = edited == facts.end();

    detail::FirstError error;
    // Where layouts differ, each gradient goes in its logical order, and an error has its name.
    const Way fresh = vote.same_layouts ? Way::InGroup : Way::Alone;
    reduce(facts, error, [&](std::uint64_t f) {
      const bool sent = (f & Gradient::kSent) != 0;
      if (!is_sent_once(f) || (!usable && !sent)) return Way::None;
      if (!usable || is_sent_again(f)) return Way::Unwanted;
      return sent ? Way::Alone : stays_sparse(f) ? Way::Sparse : fresh;
    });
    reduce(facts, error, [&](std::uint64_t f) {
      if (!usable || !is_sent_again(f)) return Way::None;
      return stays_sparse(f) ? Way::Sparse : fresh;
    });
    averaged_ = usable && !error;
    for (std::size_t i = 0; i < facts.size(); ++i) {
      const std::uint64_t f = facts[i];
      gradients()[i]->finish(averaged_ && (f & Gradient::kPresent) != 0 && is_sent_once(f), f);
    }
    error.rethrow();
    if (usable) return;
    throw Error(ErrorCode::InvalidUsage,
                concat("the gradient ", quote(gradients()[edited - facts.begin()]->name()),
                       " was edited between backward() and synchronize(), while it was being "
                       "averaged.\n       Call the DistributedOptimizer's synchronize() before you "
                       "clip or scale gradients, and its zero_grad() to clear them."));
  }

  at::Tensor step(const std::function<at::Tensor()>& closure) {
    if (alone_) return optimizer_.step(closure);
    if (recipe_->reduction.op == Adasum) return step_with_adasum(closure);
    // An optimizer need not call its closure first, so what backward has left is averaged anyway.
    averaged_ |= static_cast<bool>(closure);
    synchronize(/*again=*/false);
    const auto afterwards = c10::make_scope_exit([this] { note_step(); });
    if (!closure) return optimizer_.step();
    note_step();
    return optimizer_.step([&] {
      at::Tensor loss = closure();
      synchronize(/*again=*/false);
      note_step();
      if (!loss.defined()) return loss;
      // A line search must take the same turns on every rank.
      return allreduce(
          loss.detach(),
          {.name = "optimizer.loss" + suffix_, .op = recipe_->reduction.op, .process_set = set()});
    });
  }

  at::Tensor step_as_is(const std::function<at::Tensor()>& closure) {
    const auto afterwards = c10::make_scope_exit([this] { note_step(); });
    return optimizer_.step(closure);
  }

 private:
  enum class Way { None, Unwanted, Alone, InGroup, Sparse };

  struct Vote {
    std::vector<std::uint64_t> facts;  // Of each gradient.
    bool same_layouts;
  };

  const std::vector<std::shared_ptr<Gradient>>& gradients() const {
    return parameters_.gradients();
  }
  const ProcessSet& set() const { return recipe_->reduction.process_set; }

  void note_step() {
    averaged_ = false;
    for (const auto& gradient : gradients()) gradient->note_step();
  }

  bool stays_sparse(std::uint64_t facts) const {
    return (facts & Gradient::kDense) == 0 && !recipe_->sparse_as_dense;
  }

  at::Tensor step_with_adasum(const std::function<at::Tensor()>& closure) {
    const Vote vote = compare_facts();
    const Uninterruptible all_are_here;
    std::vector<at::Tensor> moving;
    for (std::size_t i = 0; i < vote.facts.size(); ++i) {
      if ((vote.facts[i] & (Gradient::kTrainable | Gradient::kPresent)) == 0) continue;
      moving.push_back(gradients()[i]->parameter());
    }
    return detail::step_with_adasum([&] { return optimizer_.step(closure); }, moving,
                                    recipe_->named("optimizer.changes" + suffix_));
  }

  // The facts travel in the negotiation, so no rank has to read anything back from its device.
  Vote compare_facts() {
    parameters_.update(optimizer_);
    Request request{.name = "optimizer.step" + suffix_,
                    .signature = {.collective = Collective::Barrier, .process_set = set().id()}};
    request.votes.reserve(gradients().size() + 5);
    std::uint64_t layouts = 0;
    for (const auto& gradient : gradients()) {
      request.votes.push_back(gradient->facts() | (averaged_ ? 0 : Gradient::kFresh));
      layouts = hash_layout(layouts, gradient->like());
    }
    const std::uint64_t checksum = parameters_.checksum();
    request.votes.insert(request.votes.end(),
                         {checksum, ~checksum, layouts, ~layouts, wants_check_ ? 1U : 0U});
    const Work work = run_vote(request);
    const std::span<const std::uint64_t> facts = work.tally().first(gradients().size());
    if (work.tally().back() != 0) warn_if_replicas_differ(work.absent());
    Vote vote{{facts.begin(), facts.end()}, all_agree(work.tally().last(3))};
    const int voters = recipe_->ranks - static_cast<int>(work.absent().size());
    for (const auto& gradient : gradients()) gradient->note_voters(voters);

    // A rank that has joined may have left early gradients behind, which this step's would pair
    // with. So each gradient is sent once in vain.
    const std::pair absence(runtime().joins(), work.absent().size());
    if (std::exchange(absence_, absence) == absence || work.absent().empty()) return vote;
    for (std::uint64_t& f : vote.facts) {
      if ((f & Gradient::kTrainable) != 0) f |= Gradient::kSent | Gradient::kStale;
    }
    return vote;
  }

  Work run_vote(const Request& request) const {
    try {
      Work work = runtime().run(request);
      if (all_agree(work.tally().last(5))) return work;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Mismatch) throw;
    }
    throw Error(ErrorCode::Mismatch,
                concat("the ranks' optimizers differ in their options, or in the number, the names "
                       "or the order of their parameters; that of rank ",
                       rank(), " has ", gradients().size()));
  }

  void warn_if_replicas_differ(std::span<const int> absent) {
    wants_check_ = false;
    const std::string difference =
        detail::compare_replicas(parameters_.replicas(), {"optimizer.replicas" + suffix_, set()});
    std::vector<int> present;
    std::ranges::set_difference(set().ranks(), absent, std::back_inserter(present));
    if (difference.empty() || rank() != present.front()) return;
    runtime().warn(concat("at the optimizer's first step, ", difference, kNewLine,
                          "If that is intended, ignore this, or in C++ turn check_replicas off."));
  }

  template <typename Choose>
  void reduce(std::span<const std::uint64_t> facts, detail::FirstError& error, Choose choose) {
    GradientGroups groups(suffix_, *recipe_, error);
    std::vector<Gradient*> alone;
    // Backward's order, so that the first waits are for the first to finish.
    for (std::size_t i = facts.size(); i-- > 0;) {
      const Way way = choose(facts[i]);
      if (way == Way::None) continue;
      Gradient& gradient = *gradients()[i];
      if (way == Way::InGroup && GradientGroups::can_take(gradient.like())) {
        groups.add(gradient);
        continue;
      }
      error.attempt([&] {
        way == Way::Sparse ? gradient.send_sparse(facts[i])
                           : gradient.send(/*final=*/way != Way::Unwanted);
      });
      alone.push_back(&gradient);
    }
    groups.finish();
    for (Gradient* gradient : alone) error.attempt([&] { gradient->wait(); });
  }

  torch::optim::Optimizer& optimizer_;
  std::shared_ptr<detail::Recipe> recipe_;
  std::string suffix_;
  std::shared_ptr<detail::Overlap> overlap_;
  detail::ParameterList parameters_;
  bool alone_;
  bool wants_check_;
  bool averaged_ = false;  // Since the last step() or zero_grad().
  std::pair<std::uint64_t, std::size_t>
      absence_;  // The joins and the absent ranks at the last vote.
};

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer* optimizer,
                                           const NamedTensors& named_parameters,
                                           const OptimizerOptions& options)
    : impl_(std::make_unique<Impl>(*optimizer, named_parameters, options)) {}

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                           const OptimizerOptions& options)
    : DistributedOptimizer(optimizer, NamedTensors(), options) {}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer::~DistributedOptimizer() = default;

void DistributedOptimizer::zero_grad(bool set_to_none) {
  impl_->zero_grad(set_to_none);
}

void DistributedOptimizer::set_backward_passes_per_step(std::optional<int> passes) {
  impl_->set_passes(passes);
}

void DistributedOptimizer::synchronize() {
  impl_->synchronize(/*again=*/true);
}

torch::optim::Optimizer& DistributedOptimizer::optimizer() const {
  return impl_->optimizer();
}

void DistributedOptimizer::ensure_synchronized() {
  impl_->synchronize(/*again=*/false);
}

at::Tensor DistributedOptimizer::step(const std::function<at::Tensor()>& closure) {
  return as_update(closure, [this](const auto& watched) { return impl_->step(watched); });
}

at::Tensor DistributedOptimizer::step_without_synchronize(
    const std::function<at::Tensor()>& closure) {
  return as_update(closure, [this](const auto& watched) { return impl_->step_as_is(watched); });
}

}  // namespace halay
