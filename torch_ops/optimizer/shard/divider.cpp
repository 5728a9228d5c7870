#include "torch_ops/optimizer/shard/divider.h"

#include <algorithm>

#include "torch_ops/ops/core/call.h"

namespace halay::detail {
namespace {

// Each piece costs its owner the optimizer's work for one tensor, so small tensors stay whole. No
// member gets more than one piece above the others: neither overall, nor by much in a bucket.
constexpr std::size_t kPiecesInShare = 32;
constexpr std::size_t kMostPieceBytes = std::size_t{64} << 10;

// Large pieces start at multiples of so many elements, from which kernels read fastest.
constexpr std::int64_t kAlignment = 16;

}  // namespace

Divider::Divider(int members, int own, std::size_t total, bool may_split)
    : own_(own),
      piece_bytes_(
          may_split ? std::clamp<std::size_t>(total / members / kPiecesInShare, 1, kMostPieceBytes)
                    : SIZE_MAX),
      loads_(members) {}

void Divider::note(const Division& division, std::size_t element_bytes) {
  for (std::size_t member = 0; member < loads_.size(); ++member) {
    loads_[member] += division.counts[member] * element_bytes;
  }
}

Division Divider::divide(const at::Tensor& parameter, at::DimVector strides) {
  const std::int64_t numel = parameter.numel();
  const auto wanted = static_cast<std::int64_t>(parameter.nbytes() / piece_bytes_ + 1);
  const std::int64_t pieces =
      std::max<std::int64_t>(std::min<std::int64_t>({wanted, numel, std::ssize(loads_)}), 1);
  std::vector<int> by_load(loads_.size());
  std::iota(by_load.begin(), by_load.end(), 0);
  std::ranges::stable_sort(by_load, {}, [this](int member) { return loads_[member]; });
  by_load.resize(pieces);

  Division division{at::DimVector(parameter.sizes()), std::move(strides),
                    std::vector<std::int64_t>(loads_.size()), std::ranges::min(by_load), own_};
  const std::int64_t unit = numel / pieces >= 64 * kAlignment ? kAlignment : 1;
  const std::int64_t units = numel / unit;
  for (std::int64_t i = 0; i < pieces; ++i) {
    division.counts[by_load[i]] = unit * (units / pieces + (i < units % pieces ? 1 : 0));
  }
  division.counts[std::ranges::max(by_load)] += numel % unit;
  note(division, parameter.itemsize());
  return division;
}

std::vector<bool> find_overlaps(std::span<const Parameter> parameters,
                                const std::vector<bool>& is_divided) {
  std::vector<std::tuple<const std::byte*, const std::byte*, std::size_t>> ranges;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value();
    if (!is_divided[i] || !has_memory(value) || value.numel() == 0) continue;
    const auto [begin, end] = memory_of(value);
    ranges.emplace_back(begin, end, i);
  }
  std::ranges::sort(ranges);
  std::vector<bool> overlaps(parameters.size());
  for (std::size_t i = 1; i < ranges.size(); ++i) {
    overlaps[std::get<2>(ranges[i])] = std::get<0>(ranges[i]) < std::get<1>(ranges[i - 1]);
  }
  return overlaps;
}

}  // namespace halay::detail
