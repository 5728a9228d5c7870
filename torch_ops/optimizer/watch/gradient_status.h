#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// What one rank knows about a parameter's gradient. The vote combines those of all ranks with OR.
struct GradientStatus {
  enum Flag : std::uint8_t {
    kPresent = 1,  ///< The parameter has a gradient.
    kFresh = 2,    ///< It is not known to be averaged yet.
    kDense = 4,    ///< It is present, and not sparse.
    kTrainable = 8,
    kStale = 16,        ///< Its bucket left with other values than it has now.
    kEdited = 32,       ///< Something other than backward has changed it.
    kUnsupported = 64,  ///< It has a dtype, layout or device that cannot be sent.
    kUnderDdp = 128,    ///< DistributedDataParallel reduces it too.
  };

  /// What the tensors themselves show.
  static GradientStatus of(const at::Tensor& parameter);

  bool has(unsigned flags) const { return (bits & flags) == flags; }
  void add(unsigned flags) { bits |= flags; }

  /// Whether it is to be exchanged in this step.
  bool is_due() const { return has(kPresent | kFresh); }

  /// If it is present: a type that holds the values of every rank.
  at::ScalarType dtype() const;

  /// If it is sparse.
  std::int64_t sparse_dim() const;

  std::uint64_t bits = 0;
};

}  // namespace halay::detail
