#pragma once

#include <halay/torch/collectives.h>

namespace halay::detail {

class OptimizerState;

/// How a sharded update would treat an optimizer.
struct ShardingFit {
  bool is_elementwise = true;
  bool has_step_hooks = false;  ///< They need whole gradients.
};

/// The optimizer of one rank, in C++ or in Python.
class LocalOptimizer {
 public:
  virtual ~LocalOptimizer() = default;

  /// Appends the parameters of all groups. The pointers stay valid until the groups change.
  virtual void list_parameters(std::vector<const at::Tensor*>& parameters) const = 0;

  /// The name of its class, such as "Adam".
  virtual std::string class_name() const = 0;

  /// Empty if it has none.
  virtual std::string name_of(const at::Tensor& parameter) const = 0;

  /// Those of its groups, for a message.
  virtual std::string learning_rates() const = 0;

  /// All members call it. If it throws an Error, it does so on all.
  virtual void broadcast_state(Runtime& runtime, int root, const BroadcastOptions& options) = 0;

  /// Throws InvalidArgument, with the class's name, if its update cannot be sharded.
  virtual OptimizerState& shardable_state() = 0;

  /// Whether its step runs user code, which may read or edit the gradients.
  virtual bool has_step_hooks() const { return false; }

  /// From now until the step returns, no signal handler may run user code on this thread.
  virtual void defer_signals() {}

  /// Empty if its update cannot be sharded.
  virtual std::optional<ShardingFit> sharding_fit() const = 0;

  /// The step that was under way will never end, and its gradients are gone.
  virtual void forget_step() {}

  /// While the result lives, no garbage collector frees the optimizer. Null if one has begun to.
  virtual std::shared_ptr<const void> keep_alive() const { return {std::shared_ptr<void>(), this}; }
};

}  // namespace halay::detail
