#include "torch_ops/parameter_list.h"

#include <torch/optim/optimizer.h>
#include <torch/ordered_dict.h>

#include <unordered_set>

#include "runtime/common/text.h"

namespace halay::detail {

ParameterList::ParameterList(const NamedTensors& named, std::string suffix,
                             const OptimizerOptions& options, std::shared_ptr<const Recipe> recipe,
                             std::shared_ptr<Overlap> overlap)
    : suffix_(std::move(suffix)),
      recipe_(std::move(recipe)),
      overlap_(std::move(overlap)),
      group_count_(options.num_groups + options.groups.size()) {
  for (const auto& item : named) {
    names_.emplace(item.value().unsafeGetTensorImpl(), std::pair(item.value(), item.key()));
  }
  for (std::size_t group = 0; group < options.groups.size(); ++group) {
    for (const at::Tensor& parameter : options.groups[group]) {
      if (parameter.defined() &&
          groups_.emplace(parameter.unsafeGetTensorImpl(), std::pair(parameter, group)).second)
        continue;
      throw Error(ErrorCode::InvalidArgument,
                  concat("DistributedOptimizer: group ", group,
                         " has a parameter that is undefined, or listed twice"));
    }
  }
}

void ParameterList::update(const torch::optim::Optimizer& optimizer) {
  std::size_t position = 0;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (position == listed_.size()) listed_.emplace_back();
      std::shared_ptr<Gradient>& gradient = listed_[position];
      if (!gradient || !gradient->parameter().is_same(parameter)) {
        gradients_.clear();
        gradient = Gradient::of(parameter, concat("grad.", name_of(parameter, position), suffix_),
                                recipe_, overlap_);
      }
      gradient->watch();
      ++position;
    }
  }
  if (position != listed_.size() || gradients_.empty()) {
    listed_.resize(position);
    gradients_.clear();
    checksum_ = recipe_->checksum();
    std::unordered_set<const Gradient*> seen;
    for (const auto& gradient : listed_) {
      if (!seen.insert(gradient.get()).second) continue;
      gradients_.push_back(gradient);
      checksum_ = checksum_ * 31 + hash_of(gradient->name());
    }
  }
  if (group_count_ > 0) form_groups();
}

std::vector<Replica> ParameterList::replicas() const {
  std::vector<Replica> replicas;
  replicas.reserve(gradients_.size());
  for (const auto& gradient : gradients_) {
    replicas.push_back({name_of(gradient->parameter(), replicas.size()), gradient->parameter()});
  }
  return replicas;
}

std::string ParameterList::name_of(const at::Tensor& parameter, std::size_t position) const {
  const auto named = names_.find(parameter.unsafeGetTensorImpl());
  return named == names_.end() ? std::to_string(position) : named->second.second;
}

void ParameterList::form_groups() const {
  std::vector<Gradient*> trainable;
  for (const auto& gradient : gradients_) {
    if (gradient->parameter().requires_grad()) trainable.push_back(gradient.get());
  }
  const std::size_t count =
      groups_.empty() ? std::min(group_count_, trainable.size()) : group_count_;
  const auto missing = std::make_shared<std::vector<std::atomic<int>>>(count);
  for (std::size_t i = 0; i < trainable.size(); ++i) {
    const auto listed = groups_.find(trainable[i]->parameter().unsafeGetTensorImpl());
    if (!groups_.empty() && listed == groups_.end()) continue;
    std::atomic<int>& own =
        (*missing)[groups_.empty() ? i * count / trainable.size() : listed->second.second];
    ++own;
    trainable[i]->leave_with({missing, &own});
  }
}

}  // namespace halay::detail
