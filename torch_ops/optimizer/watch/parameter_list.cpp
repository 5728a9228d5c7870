#include "torch_ops/optimizer/watch/parameter_list.h"

#include <unordered_map>

#include "support/prefetch.h"
#include "support/text.h"
#include "torch_ops/optimizer/core/agreement.h"

namespace halay::detail {

ParameterList::~ParameterList() {
  for (const Parameter& parameter : parameters_) parameter.watcher->unsubscribe(listener_);
}

void ParameterList::update(const GradientWatcher::Options& options) {
  listed_.clear();
  optimizer_.list_parameters(listed_);
  for (const at::Tensor* tensor : listed_) prefetch(*tensor);
  for (const Parameter& parameter : parameters_) prefetch(*parameter.watcher);
  if (!is_unchanged()) rebuild(options);
}

// A training step evicts all that belongs to a parameter from the core's cache. Each loop follows
// one more pointer, for all parameters at once, so that their cache misses overlap.
void ParameterList::prefetch_gradients() const {
  for (const Parameter& each : parameters_) prefetch(*each.value().unsafeGetTensorImpl());
  for (const Parameter& each : parameters_) {
    if (const auto* meta = each.value().unsafeGetTensorImpl()->autograd_meta()) prefetch(*meta);
  }
  for (const Parameter& each : parameters_) prefetch(*each.gradient().unsafeGetTensorImpl());
  for (const Parameter& each : parameters_) {
    const c10::Storage& storage = each.gradient().unsafeGetTensorImpl()->unsafe_storage();
    if (storage) prefetch(*storage.unsafeGetStorageImpl());
  }
}

bool ParameterList::is_unchanged() {
  if (listed_.size() != positions_.size()) return false;
  for (std::size_t i = 0; i < listed_.size(); ++i) {
    Parameter& parameter = parameters_[positions_[i]];
    if (!parameter.watcher->belong_to(*listed_[i])) return false;
    parameter.tensor = listed_[i];
  }
  return true;
}

void ParameterList::rebuild(const GradientWatcher::Options& options) {
  std::vector<Parameter> parameters;
  std::vector<std::size_t> positions;
  std::unordered_map<const void*, std::size_t> known;
  for (const at::Tensor* tensor : listed_) {
    const auto [place, is_new] = known.emplace(tensor->unsafeGetTensorImpl(), parameters.size());
    if (is_new) {
      std::string name = optimizer_.name_of(*tensor);
      if (name.empty()) name = std::to_string(positions.size());
      parameters.push_back({tensor, GradientWatcher::of(*tensor), name, ""});
    }
    positions.push_back(place->second);
  }
  // In this order, since a watcher that loses its last listener forgets what it has seen.
  checksum_ = 0;
  for (const Parameter& parameter : parameters) {
    parameter.watcher->subscribe(listener_, parameter.name, options);
    checksum_ = mix(checksum_, hash_of(parameter.name));
  }
  for (const Parameter& parameter : parameters_) parameter.watcher->unsubscribe(listener_);
  parameters_ = std::move(parameters);
  positions_ = std::move(positions);
  name_gradients();
  ++rebuilds_;
}

void ParameterList::name_gradients() {
  for (Parameter& parameter : parameters_) parameter.op_name = "grad." + parameter.name + suffix_;
}

std::uint64_t ParameterList::structure() const {
  std::uint64_t hash = rebuilds_;
  for (const Parameter& parameter : parameters_) {
    const at::Tensor& value = parameter.value();
    hash = mix(mix(mix(hash, shape_hash(value)), value.key_set().raw_repr()), value.scalar_type());
    if (value.layout() != at::kStrided || value.is_nested()) continue;
    for (const std::int64_t stride : value.strides()) hash = mix(hash, stride);
  }
  return hash;
}

}  // namespace halay::detail
