// The CUDA kernels' indexing and arithmetic, run on the host one thread after another.

#include <gtest/gtest.h>

#include "runtime/nccl/plan.h"
#include "tests/support/values.h"

namespace halay::test {
namespace {

void run_copies(const std::vector<cuda::Copy>& copies, DataType dtype, double factor) {
  cuda::CopyList list;
  list.factor = factor;
  for (const cuda::Copy& copy : copies) list.add(copy);
  cuda::with_type(dtype, [&]<typename T>(T) {
    using Moved = std::conditional_t<cuda::kIsFloat<T>, T, std::uint8_t>;
    for (unsigned tile = 0; tile < list.tiles(); ++tile) {
      for (int thread = 0; thread < cuda::kThreadsPerBlock; ++thread) {
        cuda::copy_tile<Moved>(list, tile, thread);
      }
    }
  });
}

TEST(DeviceCode, PacksAndUnpacksTensorsOfAnySizeAndAlignment) {
  static_assert(sizeof(cuda::CopyList) <= 4096, "the limit of a kernel's arguments");
  for (const DataType dtype : {DataType::Float16, DataType::BFloat16, DataType::Float32,
                               DataType::Float64, DataType::Int8}) {
    const std::vector<Number> numbers = small_numbers(dtype, 0, 90'000, 1);
    const Bytes input = encode(dtype, numbers);
    Bytes output(input.size());
    std::vector<Number> expected(numbers.size());
    const double factor = is_integer(dtype) ? 1 : 0.5;

    // One element lies between each two tensors, and must stay zero.
    Lane lane;
    std::size_t at = 0;
    for (const std::size_t count : {8, 1, 3, 16'384, 7, 40'001, 4, 20'000}) {
      lane.append(&input[at * size_of(dtype)], &output[at * size_of(dtype)],
                  count * size_of(dtype));
      for (std::size_t i = at; i < at + count; ++i) expected[i] = numbers[i] * factor * factor;
      at += count + 1;
    }
    Bytes buffer(50'000);
    for (const cuda::Load& load :
         cuda::plan_loads(lane, buffer.size(), buffer.data(), buffer.data())) {
      ASSERT_LE(load.bytes, buffer.size());
      for (const cuda::Copy& pack : load.packs) EXPECT_EQ((pack.to - buffer.data()) % 16, 0);
      run_copies(load.packs, dtype, factor);
      run_copies(load.unpacks, dtype, factor);
    }
    EXPECT_TRUE(decode(dtype, output) == expected) << name_of(dtype);
  }
}

TEST(DeviceCode, ReducesGatheredRowsLikeTheReference) {
  constexpr int kRanks = 3;
  constexpr std::size_t kCount = 50;
  for (const DataType dtype : kDataTypes) {
    for (const ReduceOp op : kOps) {
      const Signature signature{.dtype = dtype, .op = op};
      const Reduction reduction = Reduction::of(signature, kRanks);
      if (!is_defined(dtype, op) || (reduction.is_real_float() && op != Min && op != Max)) continue;
      std::vector<std::vector<Number>> inputs;
      std::vector<Number> all;
      for (int rank = 0; rank < kRanks; ++rank) {
        inputs.push_back(small_numbers(dtype, rank, kCount, 2));
        all.insert(all.end(), inputs.back().begin(), inputs.back().end());
      }
      Bytes rows = encode(dtype, all);
      cuda::with_type(reduction.dtype, [&]<typename T>(T) {
        for (std::size_t i = 0; i < kCount; ++i) {
          cuda::reduce_rows(reduction, reinterpret_cast<T*>(rows.data()), kRanks, kCount, i);
        }
      });
      rows.resize(kCount * size_of(dtype));
      EXPECT_EQ(decode(dtype, rows), reference(signature, inputs))
          << name_of(op) << ' ' << name_of(dtype);
    }
  }
}

}  // namespace
}  // namespace halay::test
