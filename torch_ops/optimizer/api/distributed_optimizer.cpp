#include <halay/torch/optimizer.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include "support/text.h"
#include "torch_ops/optimizer/step/averager.h"

namespace halay {
namespace detail {

// NOLINTNEXTLINE(misc-use-internal-linkage): DistributedOptimizer::Impl holds one.
class LibTorchOptimizer final : public LocalOptimizer {
 public:
  LibTorchOptimizer(torch::optim::Optimizer& optimizer, const NamedTensors& named)
      : optimizer_(optimizer) {
    for (const auto& item : named) {
      names_.emplace(item.value().unsafeGetTensorImpl(), std::pair(item.value(), item.key()));
    }
  }

  torch::optim::Optimizer& get() const { return optimizer_; }

  void list_parameters(std::vector<const at::Tensor*>& parameters) const override {
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) parameters.push_back(&parameter);
    }
  }

  std::string name_of(const at::Tensor& parameter) const override {
    const auto found = names_.find(parameter.unsafeGetTensorImpl());
    return found == names_.end() ? "" : found->second.second;
  }

  std::string learning_rates() const override try {
    std::string rates;
    for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      rates += concat(rates.empty() ? "" : "/", format_number(group.options().get_lr()));
    }
    return rates;
  } catch (const c10::Error&) {
    return "";  // An optimizer of the user's own need not have any.
  }

  void broadcast_state(int root, const BroadcastOptions& options) override {
    broadcast_optimizer_state(optimizer_, root, options);
  }

 private:
  torch::optim::Optimizer& optimizer_;
  // With the tensors, so that no other can get the same address.
  std::unordered_map<const void*, std::pair<at::Tensor, std::string>> names_;
};

}  // namespace detail

struct DistributedOptimizer::Impl {
  Impl(torch::optim::Optimizer& optimizer, const NamedTensors& named,
       const OptimizerOptions& options, Update update)
      : local(optimizer, named), averager(local, options), update(std::move(update)) {}

  detail::LibTorchOptimizer local;
  detail::Averager averager;
  Update update;
};

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer* optimizer,
                                           const NamedTensors& named_parameters,
                                           const OptimizerOptions& options, Update update) {
  if (!update) update = [optimizer](const Closure& closure) { return optimizer->step(closure); };
  impl_ = std::make_unique<Impl>(*optimizer, named_parameters, options, std::move(update));
}

DistributedOptimizer::DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                           const OptimizerOptions& options)
    : DistributedOptimizer(optimizer, NamedTensors(), options) {}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer& DistributedOptimizer::operator=(DistributedOptimizer&&) noexcept = default;
DistributedOptimizer::~DistributedOptimizer() = default;

void DistributedOptimizer::forget_gradients() {
  impl_->averager.forget();
}

void DistributedOptimizer::zero_grad(bool set_to_none) {
  forget_gradients();
  optimizer().zero_grad(set_to_none);
}

void DistributedOptimizer::set_backward_passes_per_step(std::optional<int> passes) {
  impl_->averager.set_passes(passes);
}

void DistributedOptimizer::synchronize() {
  impl_->averager.synchronize(/*again=*/true);
}

void DistributedOptimizer::ensure_synchronized() {
  impl_->averager.synchronize(/*again=*/false);
}

torch::optim::Optimizer& DistributedOptimizer::optimizer() const {
  return impl_->local.get();
}

at::Tensor DistributedOptimizer::step(const Closure& closure) {
  return impl_->averager.step(impl_->update, closure);
}

at::Tensor DistributedOptimizer::step_without_synchronize(const Closure& closure) {
  return impl_->averager.step_without_synchronize(impl_->update, closure);
}

}  // namespace halay
