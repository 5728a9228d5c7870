#pragma once

#include <ATen/core/Tensor.h>

#include <numeric>

namespace halay::detail {

/// How a parameter's elements are divided among the members of a set. Each member's share is one
/// run of them, and may be empty.
struct Division {
  std::int64_t numel() const { return c10::multiply_integers(sizes); }
  std::int64_t count() const { return counts[own]; }
  std::int64_t begin(int member) const {
    return std::reduce(counts.begin(), counts.begin() + member);
  }

  /// Whether several members have a part. Otherwise `owner` has it all, in its own shape.
  bool is_split() const { return counts[owner] < numel(); }
  bool is_mine() const { return own == owner || count() > 0; }

  /// Whether the tensor's memory has the elements in this order, without gaps.
  bool fits(const at::Tensor& tensor) const;

  at::Tensor allocate_whole(const at::TensorOptions& options) const;

  /// The tensor itself if it fits and has that type, or else a dense copy that does.
  at::Tensor in_order(const at::Tensor& tensor, at::ScalarType type) const;

  /// A view of a member's share of a tensor that fits.
  at::Tensor share_of(const at::Tensor& whole, int member) const;

  at::DimVector sizes;
  at::DimVector strides;             ///< They give the order of the elements.
  std::vector<std::int64_t> counts;  ///< By member.
  int owner;                         ///< The first member with a part.
  int own;                           ///< This rank among the members.
};

/// This rank's share of one parameter's reduced gradient.
struct GradientShare {
  /// The memory for `values`, which lasts as long as type and device stay the same.
  const at::Tensor& room(at::ScalarType type, at::Device device);

  const Division division;
  at::Tensor values{};
};

/// For each of an optimizer's parameters, or null.
using GradientShares = std::vector<std::shared_ptr<GradientShare>>;

}  // namespace halay::detail
