#pragma once

#include "torch_ops/optimizer/core/local_optimizer.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::detail {

/// One of an optimizer's parameters.
struct Parameter {
  const at::Tensor& value() const { return *tensor; }
  const at::Tensor& gradient() const { return tensor->grad(); }

  const at::Tensor* tensor;  ///< Valid from an update() until the optimizer's groups change.
  std::shared_ptr<GradientWatcher> watcher;
  std::string name;
  std::string op_name;                 ///< Of its gradient, in ops and in the timeline.
  GradientWatcher::Observation own{};  ///< Before the last vote.
  GradientStatus status{};             ///< Of all ranks, from that vote.
};

/// An optimizer's parameters, tied ones only once, with a listener on each one's watcher.
class ParameterList {
 public:
  /// The arguments must outlive it. `suffix` ends the names of the gradients.
  ParameterList(const LocalOptimizer& optimizer, GradientWatcher::Listener& listener,
                const std::string& suffix)
      : optimizer_(optimizer), listener_(listener), suffix_(suffix) {}
  ParameterList(const ParameterList&) = delete;
  ParameterList& operator=(const ParameterList&) = delete;
  ~ParameterList();

  /// Call it before each use, since parameters may have been added, removed or swapped.
  void update(const GradientWatcher::Options& options);

  /// Call it when the suffix has changed.
  void name_gradients();

  void prefetch_gradients() const;

  std::span<Parameter> all() { return parameters_; }

  /// Of the names and their order.
  std::uint64_t checksum() const { return checksum_; }

  /// Changes when a parameter is replaced, or gets another shape, layout, dtype or device.
  std::uint64_t structure() const;

 private:
  bool is_unchanged();
  void rebuild(const GradientWatcher::Options& options);

  const LocalOptimizer& optimizer_;
  GradientWatcher::Listener& listener_;
  const std::string& suffix_;
  std::vector<const at::Tensor*> listed_;
  std::vector<std::size_t> positions_;  // Of each listed tensor, among the parameters.
  std::vector<Parameter> parameters_;
  std::uint64_t checksum_ = 0;
  std::uint64_t rebuilds_ = 0;
};

}  // namespace halay::detail
