#pragma once

#include "torch_ops/optimizer/core/context.h"
#include "torch_ops/optimizer/exchange/overlap_policy.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// How an optimizer's dense gradients travel. It is the same on every rank.
struct Layout {
  /// The order of one gradient's elements.
  enum class Order : std::uint8_t {
    Memory,      ///< As the parameter's lie, which is alike on all ranks.
    Logical,     ///< As in a contiguous tensor.
    Mismatched,  ///< The ranks differ in the parameter's shape or device.
  };

  /// All ranks that have voted must call it. `dtypes` has the type of each gradient that is to be
  /// in a bucket if the budget allows, and Undefined for the others.
  static Layout agree(const OptimizerContext& context, std::span<const Parameter> parameters,
                      std::span<const at::ScalarType> dtypes, OverlapPolicy& overlap);

  at::DimVector strides_of(std::size_t position, const at::Tensor& parameter) const;

  std::vector<Order> orders;
  /// The positions of each bucket's parameters. Both levels are in the order of backward.
  std::vector<std::vector<std::size_t>> buckets;
};

}  // namespace halay::detail
