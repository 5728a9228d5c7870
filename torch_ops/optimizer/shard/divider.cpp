#include "torch_ops/optimizer/shard/divider.h"

#include <algorithm>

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

}  // namespace halay::detail
