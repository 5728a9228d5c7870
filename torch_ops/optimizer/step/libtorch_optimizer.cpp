#include "torch_ops/optimizer/step/libtorch_optimizer.h"

#include <c10/util/Type.h>
#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include "support/text.h"
#include "torch_ops/optimizer/replicas/broadcast.h"
#include "torch_ops/optimizer/shard/libtorch_state.h"

namespace halay::detail {

LibTorchOptimizer::LibTorchOptimizer(torch::optim::Optimizer& optimizer, const NamedTensors& named)
    : optimizer_(optimizer) {
  for (const auto& item : named) {
    names_.emplace(item.value().unsafeGetTensorImpl(), std::pair(item.value(), item.key()));
  }
}

void LibTorchOptimizer::list_parameters(std::vector<const at::Tensor*>& parameters) const {
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    for (const at::Tensor& parameter : group.params()) parameters.push_back(&parameter);
  }
}

// "Adam" for torch::optim::Adam, and for halay::Distributed<torch::optim::Adam>.
std::string LibTorchOptimizer::class_name() const {
  constexpr std::string_view kWrapper = "halay::Distributed<";
  std::string name = c10::demangle(typeid(optimizer_).name());
  if (name.starts_with(kWrapper)) name.erase(0, kWrapper.size());
  name.resize(std::min(name.find_first_of("<>"), name.size()));
  return name.substr(name.rfind(':') + 1);
}

std::string LibTorchOptimizer::name_of(const at::Tensor& parameter) const {
  const auto found = names_.find(parameter.unsafeGetTensorImpl());
  return found == names_.end() ? "" : found->second.second;
}

std::string LibTorchOptimizer::learning_rates() const try {
  std::string rates;
  for (const torch::optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
    rates += concat(rates.empty() ? "" : "/", format_number(group.options().get_lr()));
  }
  return rates;
} catch (const c10::Error&) {
  return "";  // An optimizer of the user's own need not have any.
}

void LibTorchOptimizer::broadcast_state(Runtime& runtime, int root,
                                        const BroadcastOptions& options) {
  broadcast_optimizer_state(runtime, optimizer_, root, options);
}

OptimizerState& LibTorchOptimizer::shardable_state() {
  if (!state_) state_ = state_of_libtorch(optimizer_);
  if (state_) return *state_;
  throw Error(ErrorCode::InvalidArgument,
              concat("DistributedOptimizer: ", class_name(),
                     " cannot be sharded, since its step() may need all weights. LibTorch's own "
                     "SGD, Adam, AdamW, RMSprop and Adagrad can."));
}

std::optional<ShardingFit> LibTorchOptimizer::sharding_fit() const {
  const std::unique_ptr<OptimizerState> state = state_of_libtorch(optimizer_);
  if (!state) return std::nullopt;
  return ShardingFit{.is_elementwise = state->is_elementwise()};
}

}  // namespace halay::detail
