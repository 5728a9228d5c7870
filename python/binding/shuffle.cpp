// ElasticSampler has Horovod's order, which is that of Python's random.shuffle(). That takes a
// second for a million samples, during which all other ranks would wait for a newcomer.

#include <ATen/core/MT19937RNGEngine.h>
#include <ATen/ops/arange.h>

#include <array>
#include <bit>
#include <cstdint>

#include "python/binding/binding.h"

namespace halay::python {
namespace {

// `words` are the state of a random.Random that has just been seeded.
at::Tensor shuffled_range(std::uint32_t count,
                          const std::array<std::uint32_t, at::MERSENNE_STATE_N>& words) {
  at::mt19937 generator;
  at::mt19937_data_pod seeded = generator.data();
  seeded.state_ = words;
  generator.set_data(seeded);

  at::Tensor order = at::arange(std::int64_t{count}, at::kLong);
  auto* const indices = order.mutable_data_ptr<std::int64_t>();
  for (std::uint32_t left = count; left > 1; --left) {
    std::uint32_t drawn = left;
    while (drawn >= left) drawn = generator() >> std::countl_zero(left);
    std::swap(indices[left - 1], indices[drawn]);
  }
  return order;
}

}  // namespace

void bind_shuffle(py::module_& module) {
  module.def("shuffled_range", shuffled_range, WithoutGil());
}

}  // namespace halay::python
