#include <halay/torch/optimizer.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "runtime/common/text.h"
#include "torch_ops/first_error.h"
#include "torch_ops/gradient_groups.h"

namespace halay {
namespace {

using detail::Gradient;
using detail::GradientGroups;

// Ends the names of one optimizer's ops. Optimizers of one name are numbered, since an op that an
// earlier one sent may still be waiting.
std::string suffix_for(const OptimizerOptions& options) {
  static std::mutex mutex;
  static const Runtime* counted = nullptr;
  static std::unordered_map<std::string, int> counts;
  const std::scoped_lock lock(mutex);
  if (std::exchange(counted, &runtime()) != &runtime()) counts.clear();
  const int number = ++counts[options.name];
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

}  // namespace

class DistributedOptimizer::Impl {
 public:
  Impl(torch::optim::Optimizer& optimizer, const NamedTensors& named,
       const OptimizerOptions& options)
      : optimizer_(optimizer),
        suffix_(suffix_for(options)),
        overlap_(std::make_shared<detail::Overlap>(options.overlap_bytes, cores_for_averaging())),
        alone_(size() == 1) {
    for (const auto& item : named) {
      names_.emplace(item.value().unsafeGetTensorImpl(), std::pair(item.value(), item.key()));
    }
    if (!alone_) track_parameters();
  }

  void zero_grad(bool set_to_none) {
    for (const auto& gradient : gradients_) gradient->forget();
    optimizer_.zero_grad(set_to_none);
    averaged_ = false;
  }

  // With `again`, also the gradients that have been averaged since the last step.
  void synchronize(bool again) {
    if (alone_) return;
    if (again) averaged_ = false;
    overlap_->on_synchronize();
    track_parameters();
    const Work vote = compare_facts();
    const std::span<const std::uint64_t> facts = vote.tally().first(gradients_.size());
    const auto edited =
        std::ranges::find_if(facts, [](auto f) { return (f & Gradient::kEdited) != 0; });
    const bool usable = edited == facts.end();

    detail::FirstError error;
    // Where layouts differ, each gradient goes in its logical order, and an error has its name.
    const bool grouped = usable && all_agree(vote.tally().last(2));
    reduce(facts, error, [&](std::uint64_t f) {
      if (!is_sent_once(f)) return Way::None;
      if (!usable || is_sent_again(f)) return Way::Unwanted;
      return grouped && (f & Gradient::kSent) == 0 ? Way::InGroup : Way::Alone;
    });
    reduce(facts, error, [&](std::uint64_t f) {
      if (!usable || !is_sent_again(f)) return Way::None;
      return grouped ? Way::InGroup : Way::Alone;
    });
    averaged_ = usable && !error;
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      gradients_[i]->finish(averaged_ && (facts[i] & Gradient::kPresent) != 0 &&
                            is_sent_once(facts[i]));
    }
    error.rethrow();
    if (usable) return;
    throw Error(ErrorCode::InvalidUsage,
                concat("the gradient ", quote(gradients_[edited - facts.begin()]->name()),
                       " was edited between backward() and synchronize(), while it was being "
                       "averaged.\n       Call the DistributedOptimizer's synchronize() before you "
                       "clip or scale gradients, and its zero_grad() to clear them."));
  }

  at::Tensor step(const std::function<at::Tensor()>& closure) {
    if (alone_) return optimizer_.step(closure);
    if (!closure) synchronize(/*again=*/false);
    averaged_ = false;
    if (!closure) return optimizer_.step();
    return optimizer_.step([&] {
      const at::Tensor loss = closure();
      synchronize(/*again=*/false);
      averaged_ = false;
      // A line search must take the same turns on every rank.
      return loss.defined() ? allreduce(loss.detach(), {.name = "optimizer.loss" + suffix_}) : loss;
    });
  }

 private:
  enum class Way { None, Unwanted, Alone, InGroup };

  // Each time, since parameters may have been added, unfrozen or moved.
  void track_parameters() {
    std::size_t position = 0;
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (position == listed_.size()) listed_.emplace_back();
        std::shared_ptr<Gradient>& gradient = listed_[position];
        if (!gradient || !gradient->parameter().is_same(parameter)) {
          gradient = Gradient::of(parameter, concat("grad.", name_of(parameter, position), suffix_),
                                  overlap_);
          gradients_.clear();
        }
        gradient->watch();
        ++position;
      }
    }
    if (position == listed_.size() && !gradients_.empty()) return;
    listed_.resize(position);
    gradients_.clear();
    order_ = 0;
    std::unordered_set<const Gradient*> seen;
    for (const auto& gradient : listed_) {
      if (!seen.insert(gradient.get()).second) continue;
      gradients_.push_back(gradient);
      order_ = order_ * 31 + hash_of(gradient->name());
    }
  }

  std::string name_of(const at::Tensor& parameter, std::size_t position) const {
    const auto named = names_.find(parameter.unsafeGetTensorImpl());
    return named == names_.end() ? std::to_string(position) : named->second.second;
  }

  // The facts travel in the negotiation, so no rank has to read anything back from its device.
  Work compare_facts() const {
    Request request{.name = "optimizer.step" + suffix_,
                    .signature = {.collective = Collective::Barrier}};
    request.votes.reserve(gradients_.size() + 4);
    std::uint64_t layouts = 0;
    for (const auto& gradient : gradients_) {
      request.votes.push_back(gradient->facts() | (averaged_ ? 0 : Gradient::kFresh));
      layouts = hash_layout(layouts, gradient->like());
    }
    request.votes.insert(request.votes.end(), {order_, ~order_, layouts, ~layouts});
    try {
      Work vote = runtime().run(request);
      if (all_agree(vote.tally().last(4))) return vote;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Mismatch) throw;
    }
    throw Error(
        ErrorCode::Mismatch,
        concat("the ranks' optimizers differ in the number, the names or the order of their "
               "parameters; that of rank ",
               rank(), " has ", gradients_.size()));
  }

  template <typename Choose>
  void reduce(std::span<const std::uint64_t> facts, detail::FirstError& error, Choose choose) {
    GradientGroups groups(suffix_, error);
    std::vector<Gradient*> alone;
    // Backward's order, so that the first waits are for the first to finish.
    for (std::size_t i = facts.size(); i-- > 0;) {
      const Way way = choose(facts[i]);
      if (way == Way::None) continue;
      Gradient& gradient = *gradients_[i];
      if (way == Way::InGroup && GradientGroups::can_take(gradient.like())) {
        groups.add(gradient);
      } else {
        error.attempt([&] { gradient.send(/*final=*/way != Way::Unwanted); });
        alone.push_back(&gradient);
      }
    }
    groups.finish();
    for (Gradient* gradient : alone) error.attempt([&] { gradient->wait(); });
  }

  torch::optim::Optimizer& optimizer_;
  std::string suffix_;
  std::shared_ptr<detail::Overlap> overlap_;
  bool alone_;
  // Each holds its tensor, so that no other can get the same address.
  std::unordered_map<const void*, std::pair<at::Tensor, std::string>> names_;
  std::vector<std::shared_ptr<Gradient>> listed_;     // As the optimizer lists them.
  std::vector<std::shared_ptr<Gradient>> gradients_;  // The same, with tied weights only once.
  std::uint64_t order_ = 0;                           // A hash of their names.
  bool averaged_ = false;                             // Since the last step() or zero_grad().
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

void DistributedOptimizer::synchronize() {
  impl_->synchronize(/*again=*/true);
}

at::Tensor DistributedOptimizer::step(const std::function<at::Tensor()>& closure) {
  return impl_->step(closure);
}

}  // namespace halay
