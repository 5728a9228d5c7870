#include "tests/conformance/trial.h"

namespace halay::test {
namespace {

using enum DataType;

Trial in_set(const ProcessSet& set, Signature signature, unsigned seed = 0) {
  signature.process_set = set.id();
  return {std::move(signature), set.ranks(), seed, {}, true};
}

std::vector<int> all_but(int size, int left_out) {
  std::vector<int> ranks = ranks_below(size);
  std::erase(ranks, left_out);
  return ranks;
}

CONFORMANCE_TEST(RunsEveryCollectiveInOverlappingSetsUnderTheSameNames) {
  if (size() == 1) GTEST_SKIP() << "one rank has no subsets";
  const std::vector<ProcessSet> sets{runtime().add_process_set(all_but(size(), 0)),
                                     runtime().add_process_set(all_but(size(), 1)),
                                     runtime().process_set(0)};
  for (unsigned step = 0; step < 2; ++step) {
    std::vector<Attempt> attempts;
    for (std::size_t turn = 0; turn < sets.size(); ++turn) {
      const ProcessSet& set = sets[(turn + rank()) % sets.size()];
      if (!set.included()) continue;
      EXPECT_EQ(set.ranks()[set.rank()], rank());
      for (const Signature& signature :
           {allreduce_of(Float32, {3000}, Average), allreduce_of(Int32, {5}, Average),
            allreduce_of(Float32, {40}, Adasum), broadcast_of(Int8, {9}, set.ranks().back()),
            allgather_of(Float64, {2, 2}), alltoall_of(Int16, {3}),
            reducescatter_of(Float32, {7}, Sum)}) {
        const std::string name = signature.collective == Collective::Allreduce
                                     ? ""
                                     : std::string(name_of(signature.collective));
        attempts.emplace_back(runtime(), name, in_set(set, signature, step + set.id()));
      }
    }
    for (Attempt& attempt : attempts) EXPECT_TRUE(attempt.is_right());
  }
  EXPECT_TRUE(runtime().remove_process_set(sets[0]) && runtime().remove_process_set(sets[1]));
}

// Rank 0, through which all decisions go, is outside Halay until the others are done.
CONFORMANCE_TEST(LetsALateRankHoldUpOnlyItsOwnSets) {
  if (size() < 3) GTEST_SKIP() << "needs two sets that differ";
  const ProcessSet prompt = runtime().add_process_set(all_but(size(), 0));
  const ProcessSet late = runtime().add_process_set({1, 0});
  const Signature signature = allreduce_of(Float32, {5}, Average);
  std::optional<Attempt> held_up;
  if (rank() == 1) held_up.emplace(runtime(), "w", in_set(late, signature));
  for (unsigned step = 0; step < 30 && prompt.included(); ++step) {
    EXPECT_TRUE(Attempt(runtime(), "w", in_set(prompt, signature, step)).is_right());
  }
  EXPECT_FALSE(held_up && held_up->work().poll());
  broadcast_beside_halay("", 0);
  if (rank() == 0) held_up.emplace(runtime(), "w", in_set(late, signature));
  EXPECT_TRUE(!held_up || held_up->is_right());
  // Ranks 0 and 1 have run more unnamed ops than the others by now.
  if (late.included()) {
    EXPECT_TRUE(Attempt(runtime(), "", in_set(late, signature)).is_right());
  }
  EXPECT_TRUE(Attempt(runtime(), "", {signature, ranks_below(size())}).is_right());
  EXPECT_TRUE(runtime().remove_process_set(late) && runtime().remove_process_set(prompt));
}

CONFORMANCE_TEST(RemovesABusySetAfterTheOpsThatAllItsMembersHave) {
  if (size() < 3) GTEST_SKIP() << "needs a subset of two";
  const ProcessSet set = runtime().add_process_set({1, 2});
  const Trial trial = in_set(set, allreduce_of(Float32, {100'000}, Sum));
  std::optional<Attempt> common, lonely;
  if (set.included()) common.emplace(runtime(), "common", trial);
  if (rank() == 2) lonely.emplace(runtime(), "lonely", trial);
  EXPECT_TRUE(runtime().remove_process_set(set));
  EXPECT_TRUE(!common || common->is_right());
  EXPECT_TRUE(!lonely || lonely->fails_with(ErrorCode::InvalidUsage, "the set was removed"));
  EXPECT_EQ(set.id(), -1);
  EXPECT_FALSE(runtime().remove_process_set(set));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"no process set"},
                    [&] { Attempt(runtime(), "", trial); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"has been removed"},
                    [&] { Attempt(runtime(), "", in_set(set, trial.signature)); }));
}

CONFORMANCE_TEST(ExplainsTheMisuseOfSets) {
  const auto refused = [](ErrorCode code, const std::vector<int>& ranks, std::string_view reason) {
    return fails(code, {reason}, [&] { runtime().add_process_set(ranks); });
  };
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, {}, "at least one rank"));
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, {0, 0}, "rank 0 is listed twice"));
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, {0, size()}, "there is no rank"));
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, {-1}, "there is no rank -1"));
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, ranks_below(size()), "global_process_set"));
  EXPECT_FALSE(runtime().remove_process_set(global_process_set));
  if (size() < 3) return;
  EXPECT_TRUE(refused(ErrorCode::Mismatch, {rank() == 2 ? 1 : 0},
                      "rank 2 has called add_process_set(rank 1), ranks 0-1"));

  const ProcessSet set = runtime().add_process_set({2, 0});
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, {0, 2}, "already"));
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"remove_process_set("}, [&] {
    if (rank() == 0) {
      runtime().remove_process_set(set);
    } else {
      runtime().add_process_set({1});
    }
  }));
  const auto broadcast_from = [&](int root) {
    return Attempt(runtime(), "b", in_set(set, broadcast_of(Int8, {2}, root)));
  };
  if (set.included()) {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"the root is 1, which is not among ranks 0, 2"},
                      [&] { broadcast_from(1); }));
    EXPECT_TRUE(broadcast_from(rank()).fails_with(
        ErrorCode::Mismatch,
        "of process set " + std::to_string(set.id()) + ": rank 0 has root 0, rank 2 has 2"));
    EXPECT_TRUE(broadcast_from(2).is_right());
  } else {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"not among the set's ranks 0, 2"},
                      [&] { broadcast_from(0); }));
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"not in the process set"}, [&] { set.rank(); }));
  }
  EXPECT_TRUE(runtime().remove_process_set(set));
}

}  // namespace
}  // namespace halay::test
