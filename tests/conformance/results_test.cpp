// Each collective gives the right values, for every type and size.

#include <cmath>
#include <limits>
#include <random>

#include "tests/conformance/fixture.h"
#include "tests/support/ranks.h"

namespace halay::test {
namespace {

using enum DataType;

std::vector<Number> repeated(Number value, std::size_t count) {
  return std::vector<Number>(count, value);  // NOLINT(modernize-return-braced-init-list)
}

CONFORMANCE_TEST(RunsOnTheBackEndUnderTest) {
  const std::string wanted = backend_under_test();
  const std::string flat = transport_under_test();
  const std::string two_level = size() == 2 ? flat : "shm+" + flat;
  EXPECT_EQ(runtime().cpu_backend(), size() == 1         ? "local"
                                     : wanted == "hosts" ? two_level
                                     : wanted == "mpi"   ? flat
                                                         : "shm");
  start_small("", allreduce_of(Float32, {1}, Sum), 0).bytes();
  EXPECT_EQ(runtime().gpu_backend(), wanted == "nccl" ? "nccl" : wanted == "pinned" ? "host" : "");
  const Place& place = runtime().place();
  if (wanted == "hosts" && size() == 4) {
    EXPECT_EQ(place.local_rank, (std::array{0, 0, 1, 2}.at(rank())));
    EXPECT_EQ(place.local_size, rank() == 1 ? 1 : 3);
    EXPECT_EQ(place.cross_rank, rank() == 1 ? 1 : 0);
    EXPECT_EQ(place.cross_size, rank() < 2 ? 2 : 1);
  }
}

CONFORMANCE_TEST(ReducesEveryTypeWithEveryOp) {
  for (const std::int64_t count : {1, 2, 9, 1031}) {
    // All in flight together, so that types and ops that must not be mixed get the chance.
    std::vector<Op> ops;
    for (const DataType dtype : kDataTypes) {
      for (const ReduceOp op : kOps) {
        if (!is_defined(dtype, op)) continue;
        const Into into = ops.size() % 2 == 0 ? Into::Same : Into::Other;
        ops.push_back(start_small("", allreduce_of(dtype, {count}, op), ops.size(), into));
      }
    }
    for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
  }
}

CONFORMANCE_TEST(ScalesBeforeAndAfter) {
  std::vector<Op> ops;
  for (const DataType dtype : kDataTypes) {
    for (const ReduceOp op : kOps) {
      if (!is_defined(dtype, op) || dtype == Bool) continue;
      for (const auto& [prescale, postscale] : {std::pair{0.5, 1.0}, {1.0, 0.25}, {0.5, 2.0}}) {
        Signature signature = allreduce_of(dtype, {7, 11}, op);
        signature.prescale = prescale;
        signature.postscale = postscale;
        ops.push_back(start_small("", signature, ops.size()));
      }
    }
  }
  for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
}

CONFORMANCE_TEST(MovesEverySizeAroundTheChunkBoundaries) {
  const auto chunk = static_cast<std::int64_t>(runtime().settings().chunk_bytes / 4);
  for (const std::int64_t count :
       {std::int64_t{12}, std::int64_t{13}, std::int64_t{1024}, std::int64_t{2049}, chunk - 1,
        chunk, chunk + 1, 5 * chunk + 3}) {
    Op sum = start_small("sum", allreduce_of(Float32, {count}, Sum), 1);
    Op copy = start_small("copy", broadcast_of(Int32, {count}, size() - 1), 2);
    Op gather = start_small("gather", allgather_of(Int16, {count + rank()}), 3);
    EXPECT_TRUE(is_right(sum, 1));
    EXPECT_TRUE(is_right(copy, 2));
    EXPECT_TRUE(is_right(gather, 3));
  }
}

CONFORMANCE_TEST(MovesLongTensorsOfOddSizesAndMixedTypesTogether) {
  // Chunks of different ops are staged, summed and drained in one loop, each cut at its own places.
  std::mt19937 random(7);
  std::vector<Op> ops;
  for (unsigned i = 0; i < 40; ++i) {
    const DataType dtype =
        std::array{Float32, Float32, Float32, Int8, BFloat16, Int64}.at(random() % 6);
    const auto count = static_cast<std::int64_t>(random() % (i % 8 == 0 ? 90'000 : 7000));
    const Signature signature = i % 7 == 3
                                    ? broadcast_of(dtype, {count}, size() - 1)
                                    : allreduce_of(dtype, {count}, dtype == Int64 ? Average : Sum);
    ops.push_back(start_small("", signature, i, i % 3 == 0 ? Into::Other : Into::Same));
  }
  for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
}

CONFORMANCE_TEST(LeavesTheInputOfAnOutOfPlaceOpAlone) {
  for (const Signature& signature :
       {allreduce_of(Float32, {5000}, Average), broadcast_of(Float32, {5000}, 0),
        allgather_of(Float32, {5000})}) {
    Op op = start_small("", signature, 4, Into::Other);
    EXPECT_TRUE(is_right(op, 4));
    EXPECT_TRUE(op.input.read() == encode(Float32, small_numbers(Float32, rank(), 5000, 4)));
  }
}

CONFORMANCE_TEST(BroadcastsEveryTypeFromEveryRoot) {
  std::vector<Op> ops;
  for (const DataType dtype : kDataTypes) {
    for (int root = 0; root < size(); ++root) {
      const Into into = ops.size() % 3 == 0 ? Into::Other : Into::Same;
      ops.push_back(start_small("", broadcast_of(dtype, {3, 7}, root), ops.size(), into));
    }
  }
  for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
}

CONFORMANCE_TEST(BroadcastsMoreChunksThanRanksFromEveryRoot) {
  const auto count = static_cast<std::int64_t>(runtime().settings().chunk_bytes / 16) * size() + 5;
  for (int root = 0; root < size(); ++root) {
    Op copy = start_small("", broadcast_of(Complex128, {count}, root), 1);
    Op sum = start_small("", allreduce_of(Float32, {999}, Sum), 2);
    EXPECT_TRUE(is_right(copy, 1));
    EXPECT_TRUE(is_right(sum, 2));
  }
}

CONFORMANCE_TEST(GathersUnevenRows) {
  // One name throughout: the cache must not replay an earlier call's row counts.
  for (int round = 0; round < 4; ++round) {
    const auto rows_of = [round](int r) { return round == 3 ? 0 : (r + round) % 3 * 2; };
    for (const DataType dtype : kDataTypes) {
      Op op = start_small("rows", allgather_of(dtype, {rows_of(rank()), 3}), round);
      EXPECT_TRUE(is_right(op, round));
      for (int r = 0; r < size(); ++r) EXPECT_EQ(op.work->tally()[r], rows_of(r));
    }
  }
}

CONFORMANCE_TEST(TakesEmptyAndScalarTensors) {
  std::vector<Op> ops;
  for (const std::vector<std::int64_t>& shape :
       {std::vector<std::int64_t>{0}, {}, {1, 0, 2}, {2}}) {
    ops.push_back(start_small("", allreduce_of(Float32, shape, Sum), ops.size()));
    ops.push_back(start_small("", broadcast_of(Float32, shape, 0), ops.size()));
    if (!shape.empty()) ops.push_back(start_small("", allgather_of(Float32, shape), ops.size()));
  }
  for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
}

CONFORMANCE_TEST(AveragesFloat16WithoutOverflowOrUnderflow) {
  for (const double value : {30000.0, 65504.0, 0x1p-24}) {
    for (const std::int64_t count : {1, 7, 8, 9, 65, 9000}) {
      const std::vector<Number> input = repeated(value, count);
      EXPECT_TRUE(
          start("", allreduce_of(Float16, {count}, Average), encode(Float16, input)).numbers() ==
          input)
          << count << " times " << value;
    }
  }
}

CONFORMANCE_TEST(SumsFloat16ThatOverflowsOnlyOnTheWay) {
  if (size() < 3) GTEST_SKIP() << "two ranks have no partial sum";
  // Each pair of neighbours, which may share a host, overflows in one of the elements.
  for (const std::int64_t count : {std::int64_t{size()}, std::int64_t{9001}}) {
    std::vector<Number> input(count);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t turn = (rank() + i) % size();
      input[i] = turn < 3 ? std::array{40000, 40000, -48000}.at(turn) : 0;
    }
    EXPECT_TRUE(start("", allreduce_of(Float16, {count}, Sum), encode(Float16, input)).numbers() ==
                repeated(32000, count))
        << count;
  }
}

CONFORMANCE_TEST(AddsBFloat16InFloat32) {
  if (backend_under_test() == "nccl" || runtime().cpu_backend().starts_with("shm+"))
    GTEST_SKIP() << "rounds more than once";
  std::vector<Number> input = repeated(1, 100);
  for (std::size_t i = rank(); i < input.size(); i += size()) input[i] = 256;
  // In 16 bits, 256 + 1 would stay 256.
  const Bytes expected = encode(BFloat16, repeated(255 + size(), 100));
  EXPECT_TRUE(start("", allreduce_of(BFloat16, {100}, Sum), encode(BFloat16, input)).bytes() ==
              expected);
}

CONFORMANCE_TEST(CarriesInfinityAndNanToEveryRank) {
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64}) {
    for (const ReduceOp op : kOps) {
      std::vector<Number> input = repeated(1, 2UL * size());
      input[rank()] = std::numeric_limits<double>::quiet_NaN();
      input[size() + rank()] = (op == Min ? -1 : 1) * std::numeric_limits<double>::infinity();
      const auto output =
          start("", allreduce_of(dtype, {2L * size()}, op), encode(dtype, input)).numbers();
      for (int r = 0; r < size(); ++r) {
        EXPECT_TRUE(std::isnan(output[r].real())) << name_of(op) << ' ' << name_of(dtype);
        EXPECT_TRUE(std::isinf(output[size() + r].real())) << name_of(op) << ' ' << name_of(dtype);
      }
    }
  }
}

CONFORMANCE_TEST(AveragesIntegersExactly) {
  using Limits = std::numeric_limits<std::int64_t>;
  const std::int64_t odd = (std::int64_t{1} << 53) + 1, own = rank() + 1, mean = (size() + 1) / 2;
  const std::vector<std::int64_t> input{own,           -own,          odd,
                                        Limits::max(), Limits::min(), Limits::max() - rank()};
  const std::vector<std::int64_t> expected{
      mean, -mean, odd, Limits::max(), Limits::min(), Limits::max() - size() / 2};
  EXPECT_TRUE(start("", allreduce_of(Int64, {6}, Average), bytes_of(input)).bytes() ==
              bytes_of(expected));

  const std::vector<std::uint8_t> bright{255, 254};
  EXPECT_TRUE(start("", allreduce_of(UInt8, {2}, Average), bytes_of(bright)).bytes() ==
              bytes_of(bright));
}

CONFORMANCE_TEST(GivesTheSameBitsOnEveryRankHoweverItFuses) {
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64}) {
    std::mt19937 random(rank());
    std::normal_distribution<double> normal;
    std::vector<Bytes> inputs;
    for (const std::size_t count : {1, 5, 300, 17, 20011, 64, 3}) {
      std::vector<Number> numbers(count);
      for (Number& number : numbers) number = normal(random) * std::exp(normal(random));
      inputs.push_back(encode(dtype, numbers));
    }
    const auto start_one = [&](std::size_t i, Runtime& on) {
      const auto count = static_cast<std::int64_t>(inputs[i].size() / size_of(dtype));
      Signature signature = allreduce_of(dtype, {count}, Average);
      signature.prescale = 0.3;
      return start("bits" + std::to_string(i), signature, inputs[i], Into::Same, on);
    };

    std::vector<Bytes> alone;
    alone.reserve(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      alone.push_back(start_one(i, runtime(Tuning::Unfused)).bytes());
    }
    std::vector<Op> fused;
    for (std::size_t i = inputs.size(); i-- > 0;) fused.push_back(start_one(i, runtime()));
    Bytes all;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Bytes bytes = fused[inputs.size() - 1 - i].bytes();
      EXPECT_TRUE(backend_under_test() == "nccl" || bytes == alone[i])
          << name_of(dtype) << " tensor " << i;
      all.insert(all.end(), bytes.begin(), bytes.end());
    }
    expect_same_everywhere(all);
  }
}

}  // namespace
}  // namespace halay::test
