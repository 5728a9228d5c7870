#include "runtime/backends/reduce/reducer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cfenv>
#include <numeric>
#include <random>

#include "tests/support/values.h"

namespace halay::test {
namespace {

std::vector<Reducer> all_reducers() {
  std::vector<Reducer> reducers;
  for (const Simd simd : {Simd::Baseline, Simd::Avx2, Simd::Avx512}) {
    if (Reducer::supports(simd)) reducers.emplace_back(simd);
  }
  return reducers;
}

// Works through the inputs in steps of `step` bytes.
Bytes reduce(const Reducer& reducer, const Signature& signature, const std::vector<Bytes>& inputs,
             std::size_t step = 1 << 20) {
  const auto count = static_cast<int>(inputs.size());
  Bytes output(inputs[0].size()), copy(output.size());
  for (std::size_t at = 0; at < output.size(); at += step) {
    std::vector<const std::byte*> sources;
    sources.reserve(count);
    for (const Bytes& input : inputs) sources.push_back(&input[at]);
    reducer(Reduction::of(signature, count), {sources.data(), count, nullptr, &output[at],
                                              &copy[at], std::min(step, output.size() - at)});
  }
  EXPECT_TRUE(copy == output);
  return output;
}

template <typename Test>
void for_each_reduction(Test test) {
  for (const DataType dtype : kDataTypes) {
    for (const ReduceOp op : kOps) {
      SCOPED_TRACE(std::string(name_of(op)) + ' ' + std::string(name_of(dtype)));
      if (is_defined(dtype, op)) test(Signature{.dtype = dtype, .op = op});
    }
  }
}

TEST(Reducer, MatchesTheReferenceWithEveryInstructionSet) {
  for_each_reduction([](const Signature& signature) {
    for (const std::size_t count : {1, 15, 16, 17, 67, 300}) {
      std::vector<std::vector<Number>> numbers;
      std::vector<Bytes> inputs;
      for (int rank = 0; rank < 3; ++rank) {
        numbers.push_back(small_numbers(signature.dtype, rank, count, 1));
        inputs.push_back(encode(signature.dtype, numbers.back()));
      }
      for (const Reducer& reducer : all_reducers()) {
        EXPECT_EQ(decode(signature.dtype, reduce(reducer, signature, inputs)),
                  reference(signature, numbers))
            << reducer.instruction_set();
      }
    }
  });
}

TEST(Reducer, MakesItsSideCopiesWholeAndNoFurther) {
  for_each_reduction([](const Signature& signature) {
    for (const std::size_t count : {1, 31, 64, 1000}) {
      const Bytes input = encode(signature.dtype, small_numbers(signature.dtype, 0, count, 1));
      const std::array sources{input.data(), input.data()};
      Bytes from(input.size() + 2);
      std::ranges::generate(
          from, [random = std::mt19937(1)]() mutable { return std::byte(random() | 1); });
      for (const Reducer& reducer : all_reducers()) {
        Bytes output(input.size()), first(from.size()), second(from.size());
        const std::array<SideCopy, 2> copies{{{&first[0], &from[0]}, {&second[1], &from[1]}}};
        reducer(Reduction::of(signature, 2), {sources.data(), 2, nullptr, output.data(), nullptr,
                                              input.size(), copies.data(), 2});
        EXPECT_TRUE(output == reduce(reducer, signature, {input, input}));
        for (std::size_t i = 0; i < from.size(); ++i) {
          ASSERT_EQ(first[i], i < input.size() ? from[i] : std::byte{0});
          ASSERT_EQ(second[i], i >= 1 && i <= input.size() ? from[i] : std::byte{0});
        }
      }
    }
  });
}

TEST(Reducer, CopiesPastTheCacheAtAnyAlignmentAndNoFurther) {
  Bytes from(9000);
  std::ranges::generate(from,
                        [random = std::mt19937(1)]() mutable { return std::byte(random() | 1); });
  for (const Reducer& reducer : all_reducers()) {
    for (const std::size_t bytes : {0, 100, 4096, 8191}) {
      for (std::size_t offset = 0; offset <= 64; ++offset) {
        Bytes to(from.size()), expected(from.size());
        reducer.copy_past_cache(&to[offset], &from[3], bytes);
        std::copy_n(&from[3], bytes, &expected[offset]);
        ASSERT_TRUE(to == expected) << reducer.instruction_set() << ' ' << bytes << ' ' << offset;
      }
    }
  }
}

// Two sources have a loop of their own, which a weight of 1 avoids.
TEST(Reducer, SumsTwoSourcesAsItSumsAnyNumber) {
  using enum DataType;
  std::vector<Bytes> inputs(2, Bytes(1 << 16));
  std::mt19937 random(1);
  for (Bytes& input : inputs) std::ranges::generate(input, [&] { return std::byte(random()); });
  const std::array<const std::byte*, 2> sources{inputs[0].data(), inputs[1].data()};
  const std::array weights{1, 1};
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64}) {
    for (const ReduceOp op : {Sum, Average}) {
      const Signature signature{.dtype = dtype, .op = op};
      Bytes expected(inputs[0].size());
      const Reducer baseline(Simd::Baseline);
      baseline(Reduction::of(signature, 2),
               {sources.data(), 2, weights.data(), expected.data(), nullptr, expected.size()});
      for (const Reducer& reducer : all_reducers()) {
        EXPECT_TRUE(reduce(reducer, signature, inputs, 1000) == expected) << name_of(dtype);
      }
    }
  }
}

TEST(Reducer, GivesBitsThatDependOnNeitherPositionNorInstructionSet) {
  for_each_reduction([](Signature signature) {
    if (signature.dtype == DataType::Bool) return;
    // Random bits, so NaNs, infinities and denormals too.
    std::mt19937 random(static_cast<unsigned>(signature.dtype));
    std::vector<Bytes> inputs(3, Bytes(8192));
    for (Bytes& input : inputs) std::ranges::generate(input, [&] { return std::byte(random()); });
    for (const double prescale : {1.0, 0.3}) {
      signature.prescale = prescale;
      const Bytes expected =
          reduce(Reducer(Simd::Baseline), signature, inputs, size_of(signature.dtype));
      for (const Reducer& reducer : all_reducers()) {
        EXPECT_TRUE(reduce(reducer, signature, inputs) == expected) << reducer.instruction_set();
        EXPECT_TRUE(reduce(reducer, signature, inputs, 7 * size_of(signature.dtype)) == expected);
      }
    }
  });
}

TEST(Reducer, RoundsEvery16BitSumOnceToNearestEven) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  for (const DataType dtype : {DataType::Float16, DataType::BFloat16}) {
    std::vector<Number> all = decode(dtype, bytes_of(patterns));
    std::erase_if(all, [](Number x) { return !(std::abs(x) > 0x1p-20 && std::abs(x) < 0x1p14); });
    // Three times a 16-bit float is exact in float32, and needs two more bits than it has.
    const Signature signature{.dtype = dtype, .op = Sum};
    const Bytes expected = encode(dtype, reference(signature, {all, all, all}));
    for (const Reducer& reducer : all_reducers()) {
      EXPECT_TRUE(reduce(reducer, signature, std::vector(3, encode(dtype, all))) == expected);
    }
  }
}

TEST(Reducer, IgnoresAndKeepsTheThreadsRoundingMode) {
  const std::vector inputs{bytes_of(std::vector{1.0F}), bytes_of(std::vector{1e-10F})};
  std::fesetround(FE_UPWARD);
  const Bytes sum = reduce(Reducer(Simd::Auto), {.op = Sum}, inputs);
  const volatile float one = 1, tiny = 1e-10F;
  const volatile float afterwards = one + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_TRUE(sum == inputs[0]);
  EXPECT_GT(afterwards, 1);
}

TEST(Reducer, AveragesOnesOverManyRanks) {
  // 49 * (1 / 49.0) is just under 1.
  const std::vector inputs(49, bytes_of(std::vector<std::int32_t>{1, -1}));
  EXPECT_TRUE(reduce(Reducer(Simd::Auto), {.dtype = DataType::Int32}, inputs) == inputs[0]);
}

}  // namespace
}  // namespace halay::test
