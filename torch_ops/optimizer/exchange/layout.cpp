#include "torch_ops/optimizer/exchange/layout.h"

#include <c10/util/strides.h>

#include <map>

#include "torch_ops/optimizer/core/agreement.h"

namespace halay::detail {
namespace {

constexpr std::size_t kKiB = 1024, kMiB = kKiB * kKiB;

// A gradient that may go into a bucket.
struct Candidate {
  std::size_t position;
  std::int64_t turn;   // Its place in the order of backward.
  std::int64_t group;  // The user's, or -1.
  bool on_gpu;
  at::ScalarType wire_type;
  std::size_t bytes;
};

// Each parameter's place in this rank's last backward pass, or -1.
std::vector<std::int64_t> turns_in_backward(std::span<const Parameter> parameters) {
  std::vector<std::size_t> seen;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].own.arrival != 0) seen.push_back(i);
  }
  std::ranges::sort(seen, {}, [&](std::size_t i) { return parameters[i].own.arrival; });
  std::vector<std::int64_t> turns(parameters.size(), -1);
  for (std::int64_t turn = 0; turn < std::ssize(seen); ++turn) turns[seen[turn]] = turn;
  return turns;
}

std::vector<std::int64_t> groups_of(const OptimizerContext& context,
                                    std::span<const Parameter> parameters) {
  const auto is_trainable = [](const Parameter& each) { return each.value().requires_grad(); };
  const std::int64_t trainable = std::ranges::count_if(parameters, is_trainable);
  const std::int64_t runs = std::min<std::int64_t>(context.options.num_groups, trainable);
  std::vector<std::int64_t> groups;
  std::int64_t before = 0;
  for (const Parameter& parameter : parameters) {
    const auto listed = context.groups.find(parameter.value().unsafeGetTensorImpl());
    if (listed != context.groups.end()) {
      groups.push_back(listed->second);
    } else if (runs > 0 && is_trainable(parameter)) {
      groups.push_back(before * runs / trainable);
      ++before;
    } else {
      groups.push_back(-1);
    }
  }
  return groups;
}

// The first gradients of backward come first, since they have the most time to travel.
void keep_within(std::size_t budget, OverlapPolicy& overlap, std::vector<Candidate>& candidates) {
  std::vector<Candidate> kept;
  std::size_t used = 0;
  for (const Candidate& candidate : candidates) {
    if (!candidate.on_gpu || overlap.limits_gpus()) {
      if (candidate.bytes > budget - used) continue;
      used += candidate.bytes;
    }
    kept.push_back(candidate);
  }
  overlap.reserve(used);
  candidates = std::move(kept);
}

// A bucket is closed once it has this size. A call of NCCL is costly, so GPUs use DDP's sizes: a
// small one that starts the transfer, and then large ones. On CPUs an op is cheap, and what matters
// is that the last bucket, which backward cannot hide, is a small part of the whole.
std::size_t bytes_to_close(bool on_gpu, bool is_first, std::size_t total) {
  if (on_gpu) return is_first ? kMiB : 25 * kMiB;
  return std::clamp(total / 32, 64 * kKiB, 4 * kMiB);
}

std::vector<std::vector<std::size_t>> cut_into_buckets(std::span<const Candidate> candidates,
                                                       std::size_t fusion_threshold) {
  struct OpenBucket {
    std::optional<std::size_t> bucket;
    std::size_t bytes = 0;
    bool is_first = true;
  };
  std::size_t total = 0;
  for (const Candidate& candidate : candidates) total += candidate.bytes;
  std::map<std::tuple<std::int64_t, bool, at::ScalarType>, OpenBucket> kinds;
  std::vector<std::vector<std::size_t>> buckets;
  for (const Candidate& candidate : candidates) {
    OpenBucket& open = kinds[{candidate.group, candidate.on_gpu, candidate.wire_type}];
    if (!open.bucket) {
      open.bucket = buckets.size();
      buckets.emplace_back();
    }
    buckets[*open.bucket].push_back(candidate.position);
    open.bytes += candidate.bytes;
    const std::size_t enough = bytes_to_close(candidate.on_gpu, open.is_first, total);
    if (candidate.group < 0 && open.bytes >= std::min(enough, fusion_threshold)) {
      open = {.bucket = {}, .is_first = false};
    }
  }
  return buckets;
}

}  // namespace

Layout Layout::agree(const OptimizerContext& context, std::span<const Parameter> parameters,
                     std::span<const at::ScalarType> dtypes, OverlapPolicy& overlap) {
  const std::vector<std::int64_t> turns = turns_in_backward(parameters);
  const std::vector<std::int64_t> groups = groups_of(context, parameters);
  MaxVote vote;
  vote.add(-static_cast<std::int64_t>(std::min<std::size_t>(overlap.budget(), INT64_MAX)));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value();
    vote.add_hash(shape_hash(value));
    vote.add_hash(strides_hash(value));
    vote.add(has_memory(value) ? 0 : 1);
    vote.add(turns[i]);
    vote.add(groups[i]);
  }
  vote.run(context.runtime, context.op_name("optimizer.layout"), context.set());

  Layout layout;
  const auto budget = static_cast<std::size_t>(-vote.take());
  std::vector<Candidate> candidates;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value();
    const bool same_shape = vote.take_agreement(), same_strides = vote.take_agreement();
    const bool is_ordinary = vote.take() == 0;
    const std::int64_t turn = vote.take(), group = vote.take();
    if (!same_shape) {
      layout.orders.push_back(Order::Mismatched);
      continue;
    }
    layout.orders.push_back(same_strides && strides_hash(value) != 0 ? Order::Memory
                                                                     : Order::Logical);
    if (dtypes[i] == at::ScalarType::Undefined || !is_ordinary || value.numel() == 0) continue;
    const at::ScalarType wire_type = context.wire_type(dtypes[i]);
    // Where no hook has seen a gradient, backward is taken to start from the last parameter.
    const auto guess = static_cast<std::int64_t>(2 * parameters.size() - i);
    candidates.push_back({i, turn >= 0 ? turn : guess, group, value.is_cuda(), wire_type,
                          value.numel() * c10::elementSize(wire_type)});
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::turn);
  keep_within(budget, overlap, candidates);
  layout.buckets = cut_into_buckets(candidates, context.runtime.settings().fusion_threshold);
  return layout;
}

at::DimVector Layout::strides_of(std::size_t position, const at::Tensor& parameter) const {
  return orders[position] == Order::Memory ? at::DimVector(parameter.strides())
                                           : c10::contiguous_strides(parameter.sizes());
}

}  // namespace halay::detail
