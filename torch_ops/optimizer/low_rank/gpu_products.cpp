#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "torch_ops/optimizer/low_rank/products.h"

namespace halay::detail {
namespace {

class GpuProducts final : public Products {
 public:
  void project(const CorrectedGradient& m, const at::Tensor& factor,
               const at::Tensor& left) const override {
    left.copy_(unscale(m.gradient.mm(factor), m).addmm_(m.error, factor));
  }

  at::Tensor coefficients(const CorrectedGradient& m, const at::Tensor& basis) const override {
    return unscale(basis.t().mm(m.gradient), m).addmm_(basis.t(), m.error);
  }

  void keep_error(const CorrectedGradient& m, const at::Tensor& basis,
                  const at::Tensor& coefficients, const at::Tensor& is_finite) const override {
    const at::Tensor change = at::addmm(m.gradient, rescale(basis, m), coefficients, 1, -1);
    unscale(change, m);
    if (is_finite.defined()) change.masked_fill_(is_finite.logical_not(), 0);
    m.error.add_(change);
  }

  // GPUs differ in the order in which they add up a product. So each row becomes whole multiples
  // of one power of two, with at most `bits` bits. The dot product of two such rows then fits the
  // 53 bits of a float64, and no sum has to round.
  at::Tensor round(const at::Tensor& factors) const override {
    const auto terms = static_cast<std::uint64_t>(factors.size(2));
    const int bits = (52 - static_cast<int>(std::bit_width(terms - 1))) / 2;
    const at::Tensor wide = factors.to(at::kDouble);
    const at::Tensor shift = wide.abs().amax(2, /*keepdim=*/true).mul_(std::ldexp(1, 54 - bits));
    return wide.add(shift).sub_(shift);
  }

  void multiply(const at::Tensor& left, const at::Tensor& right,
                const at::Tensor& product) const override {
    constexpr std::int64_t kValuesAtOnce = 1 << 23;
    const std::int64_t rows = product.size(0), columns = product.size(1);
    const std::int64_t height = std::clamp<std::int64_t>(kValuesAtOnce / columns, 1, rows);
    const at::Tensor room = at::empty({height, columns}, left.options());
    const at::Tensor zero = at::zeros({}, left.options());  // Adding it turns any -0 into +0.
    for (std::int64_t first = 0; first < rows; first += height) {
      const std::int64_t count = std::min(height, rows - first);
      at::Tensor block = room.narrow(0, 0, count);
      at::addmm_out(block, zero, left.narrow(0, first, count), right.t());
      product.narrow(0, first, count).copy_(block);
    }
  }

 private:
  static at::Tensor unscale(const at::Tensor& own, const CorrectedGradient& m) {
    return m.loss_scale.defined() ? own.div_(m.loss_scale.to(own.device())) : own;
  }

  static at::Tensor rescale(const at::Tensor& values, const CorrectedGradient& m) {
    return m.loss_scale.defined() ? values * m.loss_scale.to(values.device()) : values;
  }
};

}  // namespace

const Products& Products::on_gpu() {
  static const auto* const products =
      new GpuProducts;  // Never destroyed: optimizers may be static.
  return *products;
}

}  // namespace halay::detail
