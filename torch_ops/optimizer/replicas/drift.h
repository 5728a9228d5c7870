#pragma once

// When two replicas of a parameter count as different, and how that is told.

#include <halay/torch/collectives.h>

namespace halay::detail {

/// The largest magnitude among the finite values.
double magnitude_of(const at::Tensor& values);

/// The largest difference between two tensors on the CPU. NaNs in the same places are equal.
double gap_between(const at::Tensor& a, const at::Tensor& b);

/// The largest gap that rounding explains, in weights of that type and magnitude.
double rounding_gap(at::ScalarType type, double magnitude);

/// A parameter in which some ranks differ from another.
struct Drift {
  std::string parameter;
  std::vector<int> ranks;
  int reference;
  double gap;
};

/// Throws Mismatch.
[[noreturn]] void report_drift(const Drift& drift, std::string_view cause);

}  // namespace halay::detail
