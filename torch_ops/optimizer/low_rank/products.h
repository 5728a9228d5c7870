#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// The matrix M = error + gradient / loss_scale. It is never formed, since sending early must leave
/// the error alone. Both matrices are contiguous, and float32 or float64 like the factors.
struct CorrectedGradient {
  at::Tensor error;
  at::Tensor gradient;
  at::Tensor loss_scale;  ///< A scalar, or undefined for 1.
};

/// The arithmetic that passes over a whole gradient, on one kind of device. It never waits for a
/// GPU.
class Products {
 public:
  static const Products& on(at::Device device) { return device.is_cpu() ? on_cpu() : on_gpu(); }

  virtual ~Products() = default;

  /// Writes M times `factor` into `left`.
  virtual void project(const CorrectedGradient& m, const at::Tensor& factor,
                       const at::Tensor& left) const = 0;

  /// The transpose of `basis`, times M.
  virtual at::Tensor coefficients(const CorrectedGradient& m, const at::Tensor& basis) const = 0;

  /// Makes the error M - basis * coefficients, unless `is_finite` is a scalar that is false.
  virtual void keep_error(const CorrectedGradient& m, const at::Tensor& basis,
                          const at::Tensor& coefficients, const at::Tensor& is_finite) const = 0;

  /// Prepares a stack of factors for multiply().
  virtual at::Tensor round(const at::Tensor& factors) const = 0;

  /// Writes `left` times the transpose of `right` into a contiguous matrix of any floating type.
  /// The bits are the same on any processor of this kind, and with any number of threads.
  virtual void multiply(const at::Tensor& left, const at::Tensor& right,
                        const at::Tensor& product) const = 0;

 private:
  static const Products& on_cpu();
  static const Products& on_gpu();
};

}  // namespace halay::detail
