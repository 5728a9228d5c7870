#include "torch_ops/optimizer/api/carried_gradients.h"

#include <ATen/Functions.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <halay/rounds.h>
#include <halay/torch/collectives.h>

#include <algorithm>
#include <string>
#include <utility>

namespace halay::detail {
namespace {

using Tensors = std::vector<at::Tensor>;
using Shares = std::vector<CarriedGradients::Share>;

// Each is 0 for none.
enum Column : std::uint8_t { kNeed, kDtype, kSparseDimensions, kIsMean, kColumns };

at::Tensor sparse_sum_of(const at::Tensor& parameter, const at::Tensor& part,
                         const at::TensorOptions& options, std::int64_t sparse_dimensions) {
  at::Tensor own = at::empty({0}, options.layout(at::kSparse));
  own.sparse_resize_and_clear_(parameter.sizes(), sparse_dimensions,
                               parameter.dim() - sparse_dimensions);
  if (part.defined()) own = part.to_sparse(sparse_dimensions);
  return sparse_allreduce(own, {.name = "halay.elastic.carried.sparse", .op = Sum});
}

// Adds the ranks' parts up, in their own memory. A result is undefined if it is not kept.
Shares sums_of(const Tensors& parameters, const Shares& parts, const std::vector<Need>& needs) {
  Shares sums(parameters.size());
  const bool has_any = std::ranges::any_of(needs, is_kept);
  if (elastic::vote(has_any ? 1 : 0).marks == 0) return sums;
  const at::Tensor kinds = at::zeros({std::ssize(parts), kColumns}, at::kLong);
  auto table = kinds.accessor<std::int64_t, 2>();
  for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
    const at::Tensor& values = parts[i].values;
    table[i][kNeed] = static_cast<std::int64_t>(needs[i]);
    if (!is_kept(needs[i])) continue;
    table[i][kDtype] = static_cast<std::int64_t>(values.scalar_type()) + 1;
    table[i][kSparseDimensions] = values.is_sparse() ? values.sparse_dim() : 0;
    table[i][kIsMean] = parts[i].is_mean ? 1 : 0;
  }
  allreduce_(kinds, {.name = "halay.elastic.carried.kinds", .op = Max});
  std::vector<Handle> pending;
  for (std::int64_t i = 0; i < std::ssize(parts); ++i) {
    if (!is_kept(static_cast<Need>(table[i][kNeed]))) continue;
    const auto dtype = static_cast<at::ScalarType>(table[i][kDtype] - 1);
    const at::TensorOptions options = at::dtype(dtype).device(parameters[i].device());
    at::Tensor values = parts[i].values;
    if (table[i][kSparseDimensions] > 0) {
      values = sparse_sum_of(parameters[i], values, options, table[i][kSparseDimensions]);
    } else {
      values = values.defined() ? values.to(options) : at::zeros(parameters[i].sizes(), options);
      const std::string name = "halay.elastic.carried." + std::to_string(i);
      pending.push_back(allreduce_async_(values, {.name = name, .op = Sum}));
    }
    sums[i] = {values, table[i][kIsMean] != 0, elastic::current_round()};
  }
  for (const Handle& handle : pending) synchronize(handle);
  elastic::vote();  // On a GPU, only this shows that the sums have not been aborted.
  return sums;
}

}  // namespace

CarriedGradients& CarriedGradients::get() {
  static auto* const instance = new CarriedGradients;  // Never destroyed, as the allocator may be.
  return *instance;
}

CarriedGradients::Watchers CarriedGradients::watch(const Tensors& parameters) {
  Watchers watchers;
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.is_leaf()) continue;
    const auto watcher = GradientWatcher::of(parameter);
    watcher->note_in_state();
    watchers.push_back(watcher);
  }
  return watchers;
}

CarriedGradients::Gradients CarriedGradients::gather(const Tensors& parameters,
                                                     Need (*need_of)(GradientWatcher&)) {
  const c10::InferenceMode trainable(false);
  const c10::AutoGradMode no_grad(false);
  Shares parts(parameters.size());
  std::vector<Need> needs(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto watcher = GradientWatcher::existing(parameters[i]);
    if (watcher) needs[i] = need_of(*watcher);
    if (needs[i] == Need::NoValues || !watcher->is_open()) continue;
    const bool is_mean = watcher->is_mean_of_job();
    parts[i] = {parameters[i].grad() / (is_mean ? size() : 1), is_mean};
  }
  const Shares sums = sums_of(parameters, parts, needs);
  Gradients gradients;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (sums[i].values.defined()) gradients[GradientWatcher::of(parameters[i])] = sums[i];
  }
  return gradients;
}

void CarriedGradients::replace(const Watchers& watchers, Gradients gradients) {
  for (const auto& watcher : watchers) kept_.erase(watcher);
  gradients.merge(kept_);
  kept_ = std::move(gradients);
}

// The first finish() may wait for as long as a rank works on alone, which no op may. The second
// ends the call on all ranks or on none.
void CarriedGradients::finish_call(const Tensors& parameters) {
  elastic::finish();
  if (!is_initialized()) return;
  const Watchers watchers = watch(parameters);
  const Gradients gradients = gather(parameters, [](GradientWatcher& watcher) {
    return watcher.is_open() ? Need::Needed : Need::NoValues;
  });
  elastic::finish();
  const c10::InferenceMode trainable(false);
  for (const at::Tensor& parameter : parameters) {
    const auto watcher = GradientWatcher::existing(parameter);
    const auto found = gradients.find(watcher);
    if (found != gradients.end() && !watcher->is_open())
      watcher->stand_by(parameter, found->second.values);
  }
  replace(watchers, gradients);
}

void CarriedGradients::forget_closed() {
  std::erase_if(kept_, [](const auto& each) {
    const auto watcher = each.first.lock();
    return !watcher || !(watcher->is_open() || watcher->is_standing_by());
  });
}

void CarriedGradients::put_back(const Tensors& parameters) {
  const c10::InferenceMode trainable(false);
  const c10::AutoGradMode no_grad(false);
  received_.clear();
  watch(parameters);
  Shares parts(parameters.size());
  std::vector<Need> needs(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto found = kept_.find(GradientWatcher::existing(parameters[i]));
    if (found == kept_.end() || found->second.round == elastic::current_round()) continue;
    received_[found->first] = {};
    if (rank() != 0) continue;
    needs[i] = Need::Needed;
    parts[i] = {found->second.values.clone(), found->second.is_mean};
  }
  const Shares sums = sums_of(parameters, parts, needs);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (!sums[i].values.defined()) continue;
    const auto watcher = GradientWatcher::of(parameters[i]);
    if (sums[i].is_mean || rank() == 0) {
      watcher->resume_accumulation(parameters[i], sums[i].values);
    } else {
      watcher->stand_by(parameters[i], sums[i].values);
    }
    received_[watcher] = sums[i];
  }
  // Those of a state that some rank lacks come back in its next call, unless they are cleared.
  for (const auto& [weak, share] : kept_) {
    const auto watcher = weak.lock();
    if (!watcher || share.round == elastic::current_round() || received_.contains(weak)) continue;
    const at::Tensor parameter = watcher->parameter();
    if (parameter.defined()) watcher->stand_by(parameter, share.values);
  }
}

void CarriedGradients::note_resumed() {
  received_.merge(kept_);
  kept_ = std::exchange(received_, {});
  std::erase_if(kept_, [](const auto& each) { return !each.second.values.defined(); });
}

}  // namespace halay::detail
