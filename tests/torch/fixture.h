#pragma once

#include <halay/torch.h>

#include "tests/support/errors.h"
#include "tests/support/ranks.h"

namespace halay::test {

inline torch::Device test_device() {
  return uses_gpu() ? device() : torch::kCPU;
}

/// Whole numbers from -4 to 4 that any rank can work out for any other.
inline torch::Tensor values_of(int rank, torch::IntArrayRef shape, int seed = 0) {
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(rank * 1000 + seed + 1);
  return torch::randint(-4, 5, shape, generator, torch::kFloat).to(test_device());
}

/// The values of all ranks, along a new first dimension.
inline torch::Tensor values_of_all(torch::IntArrayRef shape, int seed = 0) {
  std::vector<torch::Tensor> all;
  all.reserve(size());
  for (int r = 0; r < size(); ++r) all.push_back(values_of(r, shape, seed));
  return torch::stack(all);
}

inline torch::Tensor own(torch::IntArrayRef shape, int seed = 0) {
  return values_of(rank(), shape, seed);
}

inline torch::Tensor sum_of(torch::IntArrayRef shape, int seed = 0) {
  return values_of_all(shape, seed).sum(0);
}

inline testing::AssertionResult close(const torch::Tensor& actual, const torch::Tensor& expected,
                                      double tolerance = 0) {
  if (actual.defined() && actual.sizes() == expected.sizes() &&
      actual.dtype() == expected.dtype() &&
      (tolerance == 0 ? actual.equal(expected) : actual.allclose(expected, tolerance, tolerance))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got\n"
                                     << c10::str(actual) << "\nnot\n"
                                     << c10::str(expected);
}

}  // namespace halay::test
