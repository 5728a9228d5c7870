#pragma once

#include <halay/torch/replicas.h>

#include <unordered_map>

#include "torch_ops/optimizer/core/local_optimizer.h"
#include "torch_ops/optimizer/shard/optimizer_state.h"

namespace halay::detail {

/// One of LibTorch's optimizers, as an Averager sees it.
class LibTorchOptimizer final : public LocalOptimizer {
 public:
  /// `optimizer` must outlive it.
  LibTorchOptimizer(torch::optim::Optimizer& optimizer, const NamedTensors& named);

  torch::optim::Optimizer& get() const { return optimizer_; }

  void list_parameters(std::vector<const at::Tensor*>& parameters) const override;
  std::string class_name() const override;
  std::string name_of(const at::Tensor& parameter) const override;
  std::string learning_rates() const override;
  void broadcast_state(Runtime& runtime, int root, const BroadcastOptions& options) override;
  OptimizerState& shardable_state() override;
  std::optional<ShardingFit> sharding_fit() const override;

 private:
  torch::optim::Optimizer& optimizer_;
  // Holds the tensors too, so that no other tensor can get the same address.
  std::unordered_map<const void*, std::pair<at::Tensor, std::string>> names_;
  std::unique_ptr<OptimizerState> state_;
};

}  // namespace halay::detail
