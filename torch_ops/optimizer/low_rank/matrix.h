#pragma once

#include "torch_ops/optimizer/low_rank/low_rank_state.h"
#include "torch_ops/optimizer/low_rank/products.h"
#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// A gradient that is compressed. Its rows are its first dimension, and a complex number takes two
/// columns. In what follows, M is this rank's unscaled gradient plus its error, and Q the memory's
/// factor. Autograd must be off.
class Matrix {
 public:
  /// Whether the two factors would have at most half of the bytes of the voted gradient.
  static bool is_worth_compressing(const Parameter& parameter, int rank);

  /// `memory` must outlive it, and starts anew where it does not fit the voted gradient.
  Matrix(const Parameter& parameter, int rank, LowRankState::Memory& memory);

  /// Whether such a gradient has the device, the shape and the type that it was made for.
  bool takes(const at::Tensor& gradient) const;
  at::ScalarType dtype() const { return dtype_; }

  /// Stands for the parameter in the allreduce exchange. Its gradient is the left factor.
  const at::Tensor& proxy() const { return proxy_; }
  LowRankState::Memory& memory() const { return *memory_; }

  /// The factor of the first step.
  const at::Tensor& noise() const { return noise_; }

  /// Until take_error_back(), M is the gradient alone, and what is missed of it is kept apart.
  void set_error_aside();
  void take_error_back();

  /// Makes the left factor M Q times the loss scale, unless it is that for this revision of the
  /// gradient.
  void project(const at::Tensor& gradient, std::uint64_t revision, const at::Tensor& loss_scale);

  /// The left factor is about to be reduced.
  void forget_projection() { revision_ = 0; }

  /// M, for a gradient that may be missing. It holds a copy if the gradient has another type or
  /// layout than the error.
  CorrectedGradient corrected(const at::Tensor& gradient, const at::Tensor& loss_scale) const;

  const Products& products() const { return Products::on(proxy_.device()); }

  /// Of factors from Products::round().
  void write_product(const Parameter& parameter, const at::Tensor& left,
                     const at::Tensor& right) const;

 private:
  at::Tensor view_of(const at::Tensor& plain) const;
  at::Tensor values_of(const at::Tensor& gradient) const;

  at::DimVector sizes_;
  at::ScalarType dtype_;
  LowRankState::Memory* memory_;
  at::Tensor new_error_;  // While the memory's is aside.
  at::Tensor noise_;
  at::Tensor proxy_;
  std::uint64_t revision_ = 0;
};

}  // namespace halay::detail
