#include <halay/torch/optimizer.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include <unordered_map>
#include <unordered_set>

#include "runtime/common/text.h"
#include "torch_ops/first_error.h"
#include "torch_ops/gradient.h"

namespace halay {
namespace {

using detail::Gradient;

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

}  // namespace

class DistributedOptimizer::Impl {
 public:
  Impl(torch::optim::Optimizer& optimizer, const NamedTensors& named,
       const OptimizerOptions& options)
      : optimizer_(optimizer), suffix_(suffix_for(options)), alone_(size() == 1) {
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
    track_parameters();
    const Work vote = compare_facts();
    const std::span<const std::uint64_t> facts = vote.tally().first(gradients_.size());
    const auto all = [](std::uint64_t known, std::uint64_t wanted) {
      return (known & wanted) == wanted;
    };
    const auto edited =
        std::ranges::find_if(facts, [&](auto f) { return all(f, Gradient::kEdited); });

    // What any rank has sent, all must send, even if nobody wants the result any more.
    detail::FirstError error;
    reduce_where(facts, error, [&](std::uint64_t f) {
      return all(f, Gradient::kSent) || all(f, Gradient::kPresent | Gradient::kFresh);
    });
    reduce_where(facts, error,
                 [&](std::uint64_t f) { return all(f, Gradient::kPresent | Gradient::kStale); });
    averaged_ = !error && edited == facts.end();
    for (std::size_t i = 0; i < gradients_.size(); ++i) {
      gradients_[i]->finish(averaged_ && all(facts[i], Gradient::kPresent));
    }
    error.rethrow();
    if (edited == facts.end()) return;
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
  // Each time, since parameters may have been added, unfrozen or moved.
  void track_parameters() {
    std::size_t position = 0;
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (position == listed_.size()) listed_.emplace_back();
        std::shared_ptr<Gradient>& gradient = listed_[position];
        if (!gradient || !gradient->parameter().is_same(parameter)) {
          gradient =
              Gradient::of(parameter, concat("grad.", name_of(parameter, position), suffix_));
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
    request.votes.reserve(gradients_.size());
    for (const auto& gradient : gradients_) {
      request.votes.push_back(gradient->facts() | (averaged_ ? 0 : Gradient::kFresh));
    }
    // If ranks differ in a bit of the hash, the OR has it in both words.
    request.votes.insert(request.votes.end(), {order_, ~order_});
    try {
      Work vote = runtime().run(std::move(request));
      if (const auto hashes = vote.tally().last(2); (hashes[0] & hashes[1]) == 0) return vote;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Mismatch) throw;
    }
    throw Error(
        ErrorCode::Mismatch,
        concat("the ranks' optimizers differ in the number, the names or the order of their "
               "parameters; that of rank ",
               rank(), " has ", gradients_.size()));
  }

  template <typename Wanted>
  void reduce_where(std::span<const std::uint64_t> facts, detail::FirstError& error,
                    Wanted wanted) {
    // Backward's order, so that the first waits are for the first to finish.
    for (std::size_t i = facts.size(); i-- > 0;) {
      if (wanted(facts[i])) error.attempt([&] { gradients_[i]->send(); });
    }
    for (std::size_t i = facts.size(); i-- > 0;) {
      if (wanted(facts[i])) error.attempt([&] { gradients_[i]->wait(); });
    }
  }

  torch::optim::Optimizer& optimizer_;
  std::string suffix_;
  bool alone_;
  // Each holds its tensor, so that no other can get the same address.
  std::unordered_map<const void*, std::pair<at::Tensor, std::string>> names_;
  std::vector<std::shared_ptr<Gradient>> listed_;     // As the optimizer lists them.
  std::vector<std::shared_ptr<Gradient>> gradients_;  // The same, with tied weights only once.
  std::uint64_t order_ = 0;                           // A hash of their names.
  bool averaged_ = false;                             // Since the last step() or zero_grad().
};

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                           const NamedTensors& named_parameters,
                                           const OptimizerOptions& options)
    : impl_(std::make_unique<Impl>(optimizer, named_parameters, options)) {}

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
