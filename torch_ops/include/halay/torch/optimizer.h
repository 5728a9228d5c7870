#pragma once

#include <ATen/core/Tensor.h>
#include <halay/runtime.h>

#include <functional>
#include <optional>

namespace torch {
template <typename Key, typename Value>
class OrderedDict;
namespace nn {
class Module;
}
namespace optim {
class Optimizer;
}
}  // namespace torch

namespace halay {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// Gives every rank the root's parameters and buffers, in place. All ranks must call it. Throws
/// Mismatch if their models differ in a shape or dtype.
void broadcast_parameters(const torch::nn::Module& module, int root = 0);
void broadcast_parameters(const NamedTensors& tensors, int root = 0);

struct OptimizerOptions {
  /// Tells this optimizer's ops from those of others. Without it, ranks must construct their
  /// optimizers in the same order.
  std::string name{};
  /// The most bytes of gradients that leave during backward, each of which needs a second buffer.
  /// The others are averaged in place, in synchronize(). By default all leave early between hosts
  /// and on GPUs. On the CPUs of one host 48 MiB do, for all optimizers together, and none while
  /// backward keeps every core busy.
  std::optional<std::size_t> overlap_bytes{};
};

/// Makes an optimizer step with the average of all ranks' gradients. Gradients start on their
/// way during backward, wherever that hides their cost. The optimizer is borrowed and must outlive
/// this object; schedulers and checkpoints go on using it directly.
///
/// Until synchronize() or step(), `grad()` holds this rank's own gradient, and may be read. Further
/// backward passes accumulate. Any other edit, such as clipping, belongs after synchronize().
class DistributedOptimizer {
 public:
  /// The names show in errors and in the timeline. A parameter without one goes by its position.
  template <typename = void>  // So that GCC 12 takes `{.overlap_bytes = 0}` for the other one.
  DistributedOptimizer(torch::optim::Optimizer& optimizer, const NamedTensors& named_parameters,
                       const OptimizerOptions& options = {})
      : DistributedOptimizer(&optimizer, named_parameters, options) {}
  explicit DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                const OptimizerOptions& options = {});
  DistributedOptimizer(DistributedOptimizer&&) noexcept;
  DistributedOptimizer& operator=(DistributedOptimizer&&) noexcept;
  ~DistributedOptimizer();

  /// Clears the gradients, also those that are on their way. Involves no other rank.
  void zero_grad(bool set_to_none = true);

  /// Replaces each gradient by the average, counting zero for a rank that has none. A parameter
  /// for which no rank has one keeps none. All ranks must call it. All throw InvalidUsage if any
  /// has edited a gradient since backward; the optimizer stays usable.
  void synchronize();

  /// synchronize(), unless that has been done, and then the optimizer's step. With a closure,
  /// the gradients and the loss are averaged after each call of it. All ranks must call it.
  at::Tensor step(const std::function<at::Tensor()>& closure = nullptr);

 private:
  DistributedOptimizer(torch::optim::Optimizer* optimizer, const NamedTensors& named_parameters,
                       const OptimizerOptions& options);

  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace halay
