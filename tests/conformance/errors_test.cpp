// A wrong call gets a clear error, writes nothing, and leaves the runtime usable.

#include <limits>

#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

using enum DataType;

struct Disagreement {
  Signature most;
  Signature odd;
  std::string odd_text;
  std::string most_text;
};

std::vector<Disagreement> disagreements() {
  const Signature base = allreduce_of(Float32, {2, 3}, Sum);
  Signature prescaled = base, postscaled = base;
  prescaled.prescale = 0.5;
  postscaled.postscale = 1.0000000000000002;
  return {
      {base, allreduce_of(Float32, {2, 4}, Sum), "shape [2, 4]", "[2, 3]"},
      {base, allreduce_of(Float32, {3, 2}, Sum), "shape [3, 2]", "[2, 3]"},
      {base, allreduce_of(Float32, {0}, Sum), "shape [0]", "[2, 3]"},
      {base, allreduce_of(Int32, {2, 3}, Sum), "dtype int32", "float32"},
      {base, allreduce_of(Float32, {2, 3}, Max), "op Max", "Sum"},
      {base, prescaled, "prescale 0.5", "1"},
      {base, postscaled, "postscale 1.0000000000000002", "1"},
      {base, broadcast_of(Float32, {2, 3}, 0), "collective broadcast", "allreduce"},
      {broadcast_of(Float32, {6}, 0), broadcast_of(Float32, {6}, 1), "root 1", "0"},
      {allgather_of(Float32, {2, 3}), allgather_of(Float32, {3, 2}), "shape [*, 2]", "[*, 3]"},
  };
}

CONFORMANCE_TEST(TellsEveryRankHowTheyDisagree) {
  if (size() == 1) GTEST_SKIP() << "one rank cannot disagree";
  for (const auto& [most, odd, odd_text, most_text] : disagreements()) {
    for (int odd_rank = 0; odd_rank < size(); ++odd_rank) {
      // Agreeing first, so that the cache holds the name.
      Op before = start_small("w", most, 1);
      EXPECT_TRUE(is_right(before, 1));

      Op neighbour = start_small("neighbour", most, 2);
      const Bytes input(64, std::byte(rank() + 1));
      Op op = start("w", rank() == odd_rank ? odd : most, input);
      try {
        op.work->wait();
        ADD_FAILURE() << "no error for " << odd_text;
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::Mismatch);
        const std::string value = odd_text.substr(odd_text.find(' ') + 1);
        // Of two ranks, neither is the odd one, and rank 0 comes first.
        const bool odd_first = size() > 2 || odd_rank == 0;
        EXPECT_TRUE(mentions(
            error.what(),
            {"\"w\"", odd_text.substr(0, odd_text.find(' ')), " " + most_text,
             "rank " + std::to_string(odd_rank) + " has " + (odd_first ? odd_text : value)}));
      }
      EXPECT_TRUE(op.input.read() == input);
      EXPECT_TRUE(is_right(neighbour, 2));
    }
    Op after = start_small("w", odd, 3);
    EXPECT_TRUE(is_right(after, 3));
  }
}

CONFORMANCE_TEST(NamesAllRanksOfAMismatch) {
  if (size() != 4) GTEST_SKIP() << "written out for four ranks";
  const std::int64_t rows = rank() == 2 ? 128 : 256;
  EXPECT_TRUE(fails(
      ErrorCode::Mismatch,
      {R"(halay: allreduce "fc1.weight": rank 2 has shape [128, 4], ranks 0-1, 3 have [256, 4])"},
      [&] { start_small("fc1.weight", allreduce_of(Float32, {rows, 4}, Sum), 0).bytes(); }));
}

CONFORMANCE_TEST(RefusesWhatHasNoMeaningWithoutTellingOtherRanks) {
  const auto refused = [](const Signature& signature, std::string_view reason,
                          const std::string& name = "") {
    return fails(ErrorCode::InvalidArgument, {reason}, [&] { start(name, signature, Bytes(16)); });
  };
  if (rank() == 0) {
    for (const DataType dtype : kDataTypes) {
      for (const ReduceOp op : kOps) {
        EXPECT_TRUE(is_defined(dtype, op) ||
                    refused(allreduce_of(dtype, {1}, op), "is not defined for"));
      }
    }
    EXPECT_TRUE(refused(allreduce_of(Float32, {1}, static_cast<ReduceOp>(9)), "no reduction op"));
    EXPECT_TRUE(refused(allreduce_of(Int32, {1}, Adasum), "Adasum is not defined for int32"));
    EXPECT_TRUE(refused(reducescatter_of(Float32, {1}, Adasum), "only allreduce"));
    EXPECT_TRUE(refused(reducescatter_of(Float32, {}, Sum), "scalar"));
    EXPECT_TRUE(refused({.dtype = Bool, .op = Sum, .prescale = 2}, "cannot be scaled"));
    EXPECT_TRUE(refused({.postscale = std::numeric_limits<double>::quiet_NaN()}, "finite"));
    EXPECT_TRUE(refused(broadcast_of(Float32, {1}, size()), "the root is"));
    EXPECT_TRUE(refused(broadcast_of(Float32, {1}, -1), "the root is -1"));
    EXPECT_TRUE(refused(allgather_of(Float32, {}), "scalar"));
    EXPECT_TRUE(refused({.shape = {-2}}, "negative"));
    EXPECT_TRUE(refused({.shape = {1LL << 31, 1LL << 31}}, "2^63"));
    EXPECT_TRUE(refused({.shape = std::vector<std::int64_t>(65, 1)}, "at most 64 dimensions"));
    EXPECT_TRUE(refused({.process_set = 1}, "no process set 1"));
    EXPECT_TRUE(refused({}, "the limit is 4096", std::string(4097, 'n')));
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"missing"}, [] { runtime().submit({}); }));
  }
  // Only rank 0 made those calls, and unnamed ops still pair up.
  Op op = start_small("", allreduce_of(Float32, {3}, Sum), 6);
  EXPECT_TRUE(is_right(op, 6));
}

CONFORMANCE_TEST(RefusesOnlyTheSecondUseOfANameInFlight) {
  const Signature signature = allreduce_of(Float32, {3}, Sum);
  Op first = start_small("twice", signature, 7);
  // By now the first has most likely finished, which must not matter before its caller knows.
  runtime().run({.signature = {.collective = Collective::Barrier}});
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"\"twice\"", "in flight"},
                    [&] { start_small("twice", signature, 8); }));
  EXPECT_TRUE(is_right(first, 7));
  Op again = start_small("twice", signature, 9);
  EXPECT_TRUE(is_right(again, 9));
}

}  // namespace
}  // namespace halay::test
