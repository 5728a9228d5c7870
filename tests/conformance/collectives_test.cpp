// Alltoall, reducescatter, groups and Adasum.

#include "tests/conformance/trial.h"

namespace halay::test {
namespace {

using enum DataType;

// All at once, so that they fuse.
void expect_all_right(Runtime& runtime, const std::vector<Signature>& signatures,
                      bool uneven = true) {
  std::vector<Attempt> attempts;
  attempts.reserve(signatures.size());
  for (const Signature& signature : signatures) {
    const auto seed = static_cast<unsigned>(attempts.size());
    attempts.emplace_back(runtime, "",
                          Trial{signature, ranks_below(runtime.place().size), seed, {}, uneven});
  }
  for (Attempt& attempt : attempts) EXPECT_TRUE(attempt.is_right());
}

CONFORMANCE_TEST(SendsRowsFromAllToAllWithAndWithoutSplits) {
  std::vector<Signature> signatures{alltoall_of(Float32, {0, 3}), alltoall_of(Float32, {2, 0}),
                                    alltoall_of(Int16, {9001, 3}), alltoall_of(UInt8, {63})};
  for (const DataType dtype : kDataTypes) signatures.push_back(alltoall_of(dtype, {1, 3}));
  expect_all_right(runtime(), signatures, /*uneven=*/true);
  expect_all_right(runtime(), signatures, /*uneven=*/false);
}

CONFORMANCE_TEST(RefusesSplitsThatDoNotMakeUpTheRows) {
  const Buffer input(64);
  const auto refused = [&](std::vector<std::int64_t> splits, std::string_view reason) {
    return fails(ErrorCode::InvalidArgument, {"alltoall", reason}, [&] {
      runtime().submit(
          {.signature = alltoall_of(UInt8, {7}), .input = input.data(), .splits = splits});
    });
  };
  const auto first_of = [](std::int64_t first, std::int64_t rest) {
    std::vector<std::int64_t> splits(size(), rest);
    splits[0] = first;
    return splits;
  };
  EXPECT_TRUE(refused(first_of(6, 0), "add up to 6, but the tensor has 7 rows"));
  EXPECT_TRUE(refused(first_of(8, 0), "add up to 8"));
  EXPECT_TRUE(refused(first_of(-1, 8), "-1 is negative"));
  EXPECT_TRUE(refused(first_of(INT64_MAX, INT64_MAX), "add up to 9223372036854775807"));
  EXPECT_TRUE(refused(std::vector<std::int64_t>(size() + 1), "splits for"));
  EXPECT_TRUE(size() == 1 || refused({}, "7 rows do not divide"));
}

CONFORMANCE_TEST(ScattersEveryReductionWithTheRemainderOnTheFirstRanks) {
  std::vector<Signature> signatures;
  for (const DataType dtype : kDataTypes) {
    for (const ReduceOp op : kOps) {
      if (is_defined(dtype, op)) signatures.push_back(reducescatter_of(dtype, {7, 3}, op));
    }
  }
  for (const std::int64_t rows : {0, 1, 2, 4, 20'011}) {
    signatures.push_back(reducescatter_of(Float32, {rows, 3}, Sum));
    signatures.back().prescale = 0.5;
    signatures.back().postscale = 4;
  }
  expect_all_right(runtime(), signatures);
}

CONFORMANCE_TEST(RunsAGroupOfMixedTensorsAsOneOp) {
  std::vector<Signature> signatures{
      allreduce_of(Float32, {3}, Average), allgather_of(Float32, {2, 3}),
      reducescatter_of(Float32, {5}, Sum), allreduce_of(Float32, {0}, Max)};
  for (Signature& signature : signatures) {
    signature.group = {{Int64, {4, 2}}, {Float16, {0}}, {Float32, {5000}}, {Float16, {1}}};
  }
  signatures.push_back({.shape = {0}, .group = {{Float32, {0}}}});
  expect_all_right(runtime(), signatures);
}

CONFORMANCE_TEST(FailsAGroupAsAWhole) {
  if (size() == 1) GTEST_SKIP() << "one rank cannot disagree";
  const auto attempt = [](std::vector<TensorType> odd) {
    Signature signature = allreduce_of(Float32, {3}, Sum);
    signature.group =
        rank() == 0 ? std::move(odd) : std::vector<TensorType>{{Int32, {2}}, {Int32, {2}}};
    return Attempt(runtime(), "group", {signature, ranks_below(size())});
  };
  EXPECT_TRUE(attempt({{Int32, {2}}}).fails_with(ErrorCode::Mismatch, "rank 0 has group size 2"));
  EXPECT_TRUE(attempt({{Int32, {2}}, {Int32, {4}}})
                  .fails_with(ErrorCode::Mismatch, "tensor 2 of the group: rank 0 has shape [4]"));
  EXPECT_TRUE(attempt({{Int32, {2}}, {Int32, {2}}}).is_right());
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"tensor 1 of the group: Average is not defined"}, [] {
        runtime().submit({.signature = {.shape = {0}, .group = {{Bool, {0}}}}, .group = {{}}});
      }));
}

CONFORMANCE_TEST(CombinesEachTensorByAdasumOnAnyNumberOfRanks) {
  std::vector<Signature> signatures;
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64}) {
    for (const std::int64_t count : {0, 1, 17, 300, 9001}) {
      signatures.push_back(allreduce_of(dtype, {count}, Adasum));
    }
    signatures.push_back(allreduce_of(dtype, {100}, Sum));  // Must keep its place among them.
  }
  signatures.push_back(
      {.shape = {50}, .op = Adasum, .prescale = -2, .postscale = 0.25, .group = {{Float64, {70}}}});
  expect_all_right(runtime(), signatures);
}

CONFORMANCE_TEST(AdasumAddsOrthogonalInputsAndKeepsEqualOnes) {
  std::vector<Number> own(size()), all;
  own[rank()] = rank() + 1;
  for (int r = 0; r < size(); ++r) all.emplace_back(r + 1);
  for (const DataType dtype : {Float16, BFloat16, Float32, Float64}) {
    const Signature signature = allreduce_of(dtype, {size()}, Adasum);
    for (const std::vector<Number>& input : {own, all}) {
      EXPECT_EQ(start("", signature, encode(dtype, input)).numbers(), all);
    }
    const std::vector<Number> zeros(size());
    EXPECT_EQ(start("", signature, encode(dtype, zeros)).numbers(), zeros);
  }
}

CONFORMANCE_TEST(AdasumGivesTheSameBitsEverywhereHoweverItFuses) {
  const Trial trial{allreduce_of(Float64, {3001}, Adasum), ranks_below(size()), 5};
  Attempt alone(runtime(Tuning::Unfused), "", trial);
  ASSERT_TRUE(alone.is_right());
  Signature behind_another = allreduce_of(Float64, {77}, Adasum);
  Attempt before(runtime(), "", {behind_another, trial.members}), fused(runtime(), "", trial);
  ASSERT_TRUE(before.is_right() && fused.is_right());
  expect_same_everywhere(fused.output());
  EXPECT_TRUE(on_gpu() || fused.output() == alone.output());
}

}  // namespace
}  // namespace halay::test
