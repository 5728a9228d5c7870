#include "torch_ops/optimizer/watch/gradient_status.h"

#include <bit>

namespace halay::detail {
namespace {

// Above the flags come a bit for each dtype, and then the number of sparse dimensions.
constexpr int kFirstDtypeBit = 8, kFirstSparseBit = 24;
constexpr std::array kGradientTypes{
    at::kFloat,       at::kDouble, at::kBFloat16, at::kHalf,  at::kComplexFloat, at::kComplexDouble,
    at::kComplexHalf, at::kLong,   at::kInt,      at::kShort, at::kChar,         at::kByte};
static_assert(kGradientTypes.size() <= kFirstSparseBit - kFirstDtypeBit);

}  // namespace

GradientStatus GradientStatus::of(const at::Tensor& parameter) {
  GradientStatus status;
  if (parameter.requires_grad()) status.add(kTrainable);
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return status;
  status.add(kPresent);
  const auto* type = std::ranges::find(kGradientTypes, gradient.scalar_type());
  const bool is_dense = gradient.layout() == at::kStrided && !gradient.is_nested();
  if (type == kGradientTypes.end() || !(is_dense || gradient.is_sparse()) ||
      !(gradient.is_cpu() || gradient.is_cuda())) {
    status.add(kUnsupported);
    return status;
  }
  status.add(1U << (kFirstDtypeBit + (type - kGradientTypes.begin())));
  if (is_dense) {
    status.add(kDense);
  } else {
    status.bits |= static_cast<std::uint64_t>(gradient.sparse_dim()) << kFirstSparseBit;
  }
  return status;
}

at::ScalarType GradientStatus::dtype() const {
  auto types = static_cast<std::uint16_t>(bits >> kFirstDtypeBit);
  at::ScalarType common = kGradientTypes.at(std::countr_zero(types));
  while ((types &= types - 1) != 0) {
    common = c10::promoteTypes(common, kGradientTypes.at(std::countr_zero(types)));
  }
  return common;
}

std::int64_t GradientStatus::sparse_dim() const {
  return static_cast<std::int64_t>(bits >> kFirstSparseBit);
}

}  // namespace halay::detail
