#pragma once

#include "torch_ops/optimizer/exchange/division.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"

namespace halay::detail {

/// Divides parameters so that all members get about equally many bytes. Those that it is told of
/// keep their divisions, so no state has to move when parameters are added or unfrozen.
class Divider {
 public:
  /// `total` has the bytes of all parameters. Unless it `may_split`, each has one owner.
  Divider(int members, int own, std::size_t total, bool may_split);

  void note(const Division& division, std::size_t element_bytes);

  /// It balances best with the largest first.
  Division divide(const at::Tensor& parameter, at::DimVector strides);

 private:
  int own_;
  std::size_t piece_bytes_;
  std::vector<std::size_t> loads_;
};

/// Which of the parameters that are divided overlap another in memory. The owner of one would
/// overwrite what the owner of the other has added.
std::vector<bool> find_overlaps(std::span<const Parameter> parameters,
                                const std::vector<bool>& is_divided);

}  // namespace halay::detail
