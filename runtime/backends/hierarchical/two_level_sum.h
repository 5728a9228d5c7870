#pragma once

#include <vector>

#include "runtime/core/reduction.h"
#include "runtime/core/tree.h"

namespace halay {

/// The arithmetic of a reduction in two levels: each host combines its ranks in their order, and
/// then the hosts' results are combined in theirs. Whatever computes it this way gets the same
/// bits.
class TwoLevelSum {
 public:
  explicit TwoLevelSum(const Tree& tree) : has_one_level_(tree.host_count() == tree.size()) {
    for (int host = 0; host < tree.host_count(); ++host)
      host_sizes_.push_back(static_cast<int>(tree.ranks_of(host).size()));
  }

  /// False for a reduction that needs the inputs of all ranks in one place.
  static bool suits(const Reduction& whole) {
    return whole.op != Adasum && !whole.is_elementwise() && !may_overflow_on_a_host(whole);
  }

  Reduction within(int host, const Reduction& whole) const {
    return {whole.dtype, whole.op, exchanges_means(whole) ? host_sizes_[host] : 1,
            has_one_level_ ? 1 : whole.prescale, 1};
  }

  Reduction between_hosts(Reduction whole) const {
    if (!has_one_level_) whole.prescale = 1;
    return whole;
  }

  /// For between_hosts(): see Operands::weights.
  const int* weights(const Reduction& whole) const {
    return exchanges_means(whole) ? host_sizes_.data() : nullptr;
  }

 private:
  // What a host passes on has the tensor's type. Its mean always fits, but its sum need not.
  static bool may_overflow_on_a_host(const Reduction& whole) {
    if (whole.dtype != DataType::Float16 || whole.op == Min || whole.op == Max) return false;
    return whole.divisor == 1 || whole.prescale != 1;
  }

  // A host's sum of 16-bit floats could overflow or lose bits on its way to an Average, so hosts
  // exchange their means, and weigh them by their sizes.
  bool exchanges_means(const Reduction& whole) const {
    return !has_one_level_ && whole.is_16_bit_float() && whole.divisor > 1;
  }

  bool has_one_level_;  // Each host has one rank, which passes its input on as it is.
  std::vector<int> host_sizes_;
};

}  // namespace halay
