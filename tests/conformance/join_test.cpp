#include "tests/conformance/trial.h"

namespace halay::test {
namespace {

using enum DataType;

CONFORMANCE_TEST(GivesEachReductionsIdentityForARankThatHasJoined) {
  if (size() == 1) GTEST_SKIP() << "nobody is left to work";
  for (const int idle : {size() - 1, 0}) {
    std::vector<Attempt> attempts;
    const auto start_one = [&](const Signature& signature) {
      const auto seed = static_cast<unsigned>(2 * attempts.size() + 1);
      if (rank() != idle)
        attempts.emplace_back(runtime(), "",
                              Trial{signature, ranks_below(size()), seed, {idle}, true});
    };
    for (const DataType dtype : kDataTypes) {
      for (const ReduceOp op : kOps) {
        if (is_defined(dtype, op)) start_one(allreduce_of(dtype, {67}, op));
      }
    }
    for (const Signature& signature :
         {allreduce_of(Float32, {9000}, Adasum), allreduce_of(Float32, {0}, Sum),
          allgather_of(Int8, {2, 3}), broadcast_of(Float64, {700}, idle == 0 ? 1 : 0),
          alltoall_of(Float32, {2}), reducescatter_of(Float32, {11, 2}, Max),
          Signature{.shape = {3}, .group = {{Int32, {4}}}}}) {
      start_one(signature);
    }
    if (rank() != idle) runtime().run({.signature = {.collective = Collective::Barrier}});
    for (Attempt& attempt : attempts) EXPECT_TRUE(attempt.is_right());
    EXPECT_NE(runtime().join(), idle);
  }
}

CONFORMANCE_TEST(TellsAllWhoJoinedLastAndPairsUnnamedOpsAfterwards) {
  const int longest = size() / 2;
  const auto steps_of = [&](int r) { return r == longest ? 7 : 1 + 2 * (r % 3); };
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int step = 0; step < steps_of(rank()); ++step) {
      Trial trial{allreduce_of(Float32, {4}, Average), ranks_below(size()), 0U + step};
      std::ranges::copy_if(trial.members, std::back_inserter(trial.absent),
                           [&](int r) { return steps_of(r) <= step; });
      EXPECT_TRUE(Attempt(runtime(), step % 2 == 0 ? "w" : "", trial).is_right());
    }
    const int last = runtime().join();
    EXPECT_EQ(last, longest);
    EXPECT_TRUE(
        Attempt(runtime(), "", {broadcast_of(Float32, {4}, last), ranks_below(size())}).is_right());
  }
}

CONFORMANCE_TEST(FinishesWhatARankSubmittedBeforeItJoined) {
  Trial first{allreduce_of(Float32, {4}, Sum), ranks_below(size()), 1}, second = first;
  second.absent = {0};
  Attempt pending(runtime(), "w", first);
  if (rank() != 0) {
    EXPECT_TRUE(pending.is_right());
    EXPECT_TRUE(Attempt(runtime(), "w", second).is_right());
  }
  runtime().join();
  EXPECT_TRUE(pending.work().poll() && pending.is_right());
}

CONFORMANCE_TEST(FinishesBarriersAndGathersThatAreQueuedWithAJoinAndAShutdown) {
  if (size() == 1) GTEST_SKIP() << "nobody is left to work";
  const std::unique_ptr<Runtime> made = make_runtime(runtime().settings());
  Runtime& own = *made;
  std::vector<Attempt> attempts;
  std::vector<Work> barriers;
  for (unsigned step = 0; step < (rank() == 0 ? 1U : 3U); ++step) {
    const std::vector<int> absent(step > 0 ? 1 : 0, 0);
    barriers.push_back(
        own.submit({.signature = {.collective = Collective::Barrier}, .votes = {1UL << rank()}}));
    for (const Signature& signature :
         {allgather_of(Int32, {2, 3}), allreduce_of(Int32, {9}, Sum)}) {
      attempts.emplace_back(own, "", Trial{signature, ranks_below(size()), step, absent, true});
    }
  }
  if (rank() == 0) {
    EXPECT_TRUE(fails(ErrorCode::RankLeft, {"join needs rank 1"}, [&] { own.join(); }));
  }
  own.shutdown();
  for (Attempt& attempt : attempts) EXPECT_TRUE(attempt.is_right());
  for (std::size_t step = 0; step < barriers.size(); ++step) {
    barriers[step].wait();
    EXPECT_EQ(barriers[step].tally()[0], (1UL << size()) - (step > 0 ? 2 : 1));
  }
}

CONFORMANCE_TEST(RefusesWhatNeedsARankThatHasJoined) {
  if (size() == 1) GTEST_SKIP() << "nobody is left to work";
  if (rank() != 1) {
    Signature scaled = allreduce_of(Float32, {3}, Min);
    scaled.prescale = -1;
    for (const Signature& signature :
         {broadcast_of(Float32, {3}, 1), scaled, alltoall_of(Int8, {1})}) {
      const Trial trial{signature, ranks_below(size()), 0, {1}};
      ASSERT_NE(trial.objection(), "");
      EXPECT_TRUE(
          Attempt(runtime(), "x", trial).fails_with(ErrorCode::InvalidUsage, trial.objection()));
    }
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"during the join() of rank 1"},
                      [] { runtime().add_process_set({0}); }));
    if (size() == 3) {
      EXPECT_TRUE(Attempt(runtime(), "x", {allreduce_of(Float32, {rank()}, Sum), {0, 1, 2}})
                      .fails_with(ErrorCode::Mismatch, ": rank 0 has shape [0], rank 2 has [2]"));
    }
  }
  runtime().join();
}

}  // namespace
}  // namespace halay::test
