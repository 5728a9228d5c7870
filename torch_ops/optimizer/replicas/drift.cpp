#include "torch_ops/optimizer/replicas/drift.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/view_as_real.h>

#include <cmath>
#include <iomanip>

#include "support/text.h"

namespace halay::detail {
namespace {

at::Tensor as_reals(const at::Tensor& values) {
  if (values.is_complex()) return at::view_as_real(values);
  return values.is_floating_point() ? values : values.to(at::kDouble);
}

}  // namespace

double magnitude_of(const at::Tensor& values) {
  const at::Tensor reals = as_reals(values);
  const auto [least, most] = reals.aminmax();
  const double largest = std::max(-least.item<double>(), most.item<double>());
  return std::isfinite(largest) ? largest : reals.nan_to_num(0, 0, 0).abs_().max().item<double>();
}

double gap_between(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor x = as_reals(a), y = as_reals(b);
  const at::Tensor same = (x == y) | (x.isnan() & y.isnan());
  const auto gap = (x - y).abs_().masked_fill_(same, 0).max().item<double>();
  return std::isnan(gap) ? INFINITY : gap;
}

// CPUs with other instructions round an update differently, and those errors add up over the steps.
// Half of the digits leave room for millions of them.
double rounding_gap(at::ScalarType type, double magnitude) {
  type = c10::toRealValueType(type);
  if (!at::isFloatingType(type)) return 0;
  const double epsilon = AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, type, "epsilon",
      [] { return static_cast<double>(std::numeric_limits<scalar_t>::epsilon()); });
  return std::sqrt(epsilon) * magnitude;
}

void report_drift(const Drift& drift, std::string_view cause) {
  throw Error(
      ErrorCode::Mismatch,
      concat("the replicas differ in ", quote(drift.parameter), ": ", format_ranks(drift.ranks),
             drift.ranks.size() == 1 ? " is" : " are", " up to ", std::setprecision(2), drift.gap,
             " away from rank ", drift.reference, '.', kNewLine, cause, kNewLine,
             "If they are meant to differ, turn the optimizer's option check_replicas off."));
}

}  // namespace halay::detail
