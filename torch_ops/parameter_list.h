#pragma once

#include <unordered_map>

#include "torch_ops/gradient.h"
#include "torch_ops/replica_check.h"

namespace halay::detail {

/// An optimizer's parameters, each once, with their names, groups and Gradients.
class ParameterList {
 public:
  /// `suffix` ends the names of their ops. Throws InvalidArgument for bad groups.
  ParameterList(const NamedTensors& named, std::string suffix, const OptimizerOptions& options,
                std::shared_ptr<const Recipe> recipe, std::shared_ptr<Overlap> overlap);

  /// Call it for each step, since parameters may have been added, unfrozen or moved.
  void update(const torch::optim::Optimizer& optimizer);

  const std::vector<std::shared_ptr<Gradient>>& gradients() const { return gradients_; }
  std::vector<Replica> replicas() const;

  /// Of the names, their order and the recipe.
  std::uint64_t checksum() const { return checksum_; }

 private:
  std::string name_of(const at::Tensor& parameter, std::size_t position) const;
  void form_groups() const;

  std::string suffix_;
  std::shared_ptr<const Recipe> recipe_;
  std::shared_ptr<Overlap> overlap_;
  // These two hold their tensors, so that no other can get the same address.
  std::unordered_map<const void*, std::pair<at::Tensor, std::string>> names_;
  std::unordered_map<const void*, std::pair<at::Tensor, std::size_t>> groups_;
  std::size_t group_count_;
  std::vector<std::shared_ptr<Gradient>> listed_;     // As the optimizer lists them.
  std::vector<std::shared_ptr<Gradient>> gradients_;  // The same, with tied weights only once.
  std::uint64_t checksum_ = 0;
};

}  // namespace halay::detail
