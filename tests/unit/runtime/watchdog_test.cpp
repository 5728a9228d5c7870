#include "runtime/health/watchdog.h"

#include "tests/support/errors.h"
#include "tests/unit/runtime/simulation.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

// Four ranks on two hosts, with the default limits, in simulated time.
class Watchdogs : public testing::Test {
 protected:
  struct Rank {
    std::map<std::string, Duration> submitted_at;
    std::string last_submitted, patient_call;
    bool stopped = false;
    std::optional<Duration> blocked_at;
    std::vector<std::string> warnings;
    std::optional<Error> failure, lost;
  };

  Watchdogs() { restart(/*lost_host=*/40s); }

  void restart(Duration lost_host) {
    dogs_.clear();
    for (int rank = 0; rank < 4; ++rank) {
      dogs_.emplace_back(tree_, rank, Watchdog::Limits{60s, 1800s, lost_host},
                         [this, rank] { return state_of(ranks.at(rank)); });
    }
  }

  void submit(std::initializer_list<int> on, const std::string& name) {
    for (const int rank : on) {
      ranks.at(rank).submitted_at[name] = now_;
      ranks.at(rank).last_submitted = name;
    }
  }

  void block(int rank, const std::string& name) {
    if (!name.empty()) submit({rank}, name);
    ranks.at(rank).blocked_at = now_;
  }

  void pass(Duration time) {
    for (const Duration end = now_ + time; now_ < end;) {
      now_ += 100ms;
      for (int rank = 0; rank < 4; ++rank) {
        const RankState state = state_of(ranks.at(rank));
        const Duration oldest = state.oldest.empty() ? 0s : state.oldest[0].age;
        act(rank, [&](Watchdog::Output& output) {
          dogs_[rank].tick(now_, {oldest, state.expiry, !state.patient_call.empty()}, output);
          dogs_[rank].look_for_deadlock(state.blocked, output);
        });
      }
      // Some messages take more than one tick.
      while (!network_.empty() && random_() % 16 != 0) {
        network_.deliver_one(random_, [&](int from, int to, const std::string& bytes) {
          act(to, [&](Watchdog::Output& output) { dogs_[to].receive(from, bytes, output); });
        });
      }
    }
  }

  std::array<Rank, 4> ranks;

 private:
  RankState state_of(const Rank& rank) const {
    RankState state;
    state.last_submitted = rank.last_submitted;
    state.patient_call = rank.patient_call;
    state.blocked = now_ - rank.blocked_at.value_or(now_);
    for (const auto& [name, at] : rank.submitted_at)
      state.add({name, Collective::Allreduce, now_ - at, false});
    if (!state.oldest.empty() && state.oldest[0].age >= 1800s) state.expiry = Expiry::OfSettings;
    return state;
  }

  template <typename Action>
  void act(int index, Action action) {
    Rank& rank = ranks.at(index);
    if (rank.stopped) return;
    Watchdog::Output output;
    action(output);
    network_.send(index, std::move(output.messages));
    rank.warnings.insert(rank.warnings.end(), output.warnings.begin(), output.warnings.end());
    if (output.failure) rank.failure = output.failure;
    if (output.lost && !rank.lost) rank.lost = output.lost;
  }

  Tree tree_ = make_tree(4, 2);
  std::deque<Watchdog> dogs_;
  Network network_;
  std::mt19937 random_{std::random_device::result_type{7}};
  Duration now_{0};
};

TEST_F(Watchdogs, SayNothingWhileAllIsWell) {
  pass(3600s);
  for (const Rank& rank : ranks) EXPECT_TRUE(rank.warnings.empty() && !rank.failure && !rank.lost);
}

TEST_F(Watchdogs, ReportAfterAMinuteAndFailAfterHalfAnHour) {
  submit({0, 1, 2}, "loss");
  ranks[3].last_submitted = "val.loss";
  pass(59s);
  EXPECT_TRUE(ranks[0].warnings.empty());
  pass(4s);
  ASSERT_EQ(ranks[0].warnings.size(), 1);
  EXPECT_TRUE(
      mentions(ranks[0].warnings[0], {R"(allreduce "loss" has waited 60 s for rank 3 (node1), )"
                                      R"(which last submitted "val.loss"; ranks 0-2 have it.)"}));
  pass(1735s);
  EXPECT_EQ(ranks[0].warnings.size(), 29);
  for (const Rank& rank : ranks) EXPECT_FALSE(rank.failure);
  pass(5s);
  for (const Rank& rank : ranks) {
    ASSERT_TRUE(rank.failure);
    EXPECT_EQ(rank.failure->code(), ErrorCode::Timeout);
    EXPECT_TRUE(mentions(rank.failure->what(), {"\"loss\" has waited 1800 s for rank 3"}));
  }
}

TEST_F(Watchdogs, ShowBothSidesOfADeadlockThatRankZeroIsNotPartOf) {
  for (int i = 0; i < 100; ++i) submit({1}, "a/w" + std::to_string(i));
  pass(30s);
  submit({2, 3}, "b/w");
  pass(33s);
  ASSERT_EQ(ranks[0].warnings.size(), 1);
  EXPECT_TRUE(
      mentions(ranks[0].warnings[0],
               {R"("a/w0" has waited 60 s for ranks 0, 2-3 (node0, node1))", "; rank 1 has it",
                R"("b/w" has waited 30 s for ranks 0-1 (node0))", "More ops are waiting"}));
}

TEST_F(Watchdogs, NameAStoppedRank) {
  submit({0, 1, 2}, "w");
  ranks[3].stopped = true;
  pass(65s);
  ASSERT_EQ(ranks[0].warnings.size(), 1);
  EXPECT_TRUE(mentions(ranks[0].warnings[0], {"rank 3 (node1), which does not respond"}));
  for (int rank = 1; rank < 3; ++rank) EXPECT_TRUE(ranks.at(rank).warnings.empty());
}

TEST_F(Watchdogs, ReportADeadlockOnceAndWithinSecondsOfItsLastRank) {
  ranks[0].patient_call = "join()";
  block(0, "");
  block(1, "a");
  block(2, "a");
  pass(30s);
  EXPECT_TRUE(ranks[0].warnings.empty());
  block(3, "b");
  pass(6s);
  ASSERT_EQ(ranks[0].warnings.size(), 1);
  EXPECT_TRUE(mentions(ranks[0].warnings[0], {"every rank is blocked", "\"a\"", "\"b\""}));
  pass(20s);
  EXPECT_EQ(ranks[0].warnings.size(), 1);
}

TEST_F(Watchdogs, SeeNoDeadlockInAnOpThatAllHave) {
  for (int rank = 0; rank < 4; ++rank) block(rank, "a");
  pass(50s);
  EXPECT_TRUE(ranks[0].warnings.empty());
}

TEST_F(Watchdogs, ManageWithoutRankZero) {
  submit({1}, "w");
  ranks[0].stopped = true;
  pass(65s);
  ASSERT_EQ(ranks[1].warnings.size(), 1);
  EXPECT_TRUE(mentions(ranks[1].warnings[0], {"\"w\"", "rank 0 (node0) does not respond"}));
  pass(1740s);
  EXPECT_TRUE(ranks[1].failure);
}

TEST_F(Watchdogs, WaitInAJoinForASlowRankButNotForASilentOne) {
  ranks[1].patient_call = "join()";
  pass(7200s);
  EXPECT_TRUE(ranks[0].warnings.empty());
  ranks[3].stopped = true;
  pass(65s);
  ASSERT_FALSE(ranks[0].warnings.empty());
  EXPECT_TRUE(mentions(ranks[0].warnings[0], {"join() waits for rank 3 (node1), which does not"}));
  pass(1700s);
  EXPECT_FALSE(ranks[1].failure);
  pass(200s);
  ASSERT_TRUE(ranks[1].failure);
  EXPECT_TRUE(mentions(ranks[1].failure->what(), {"rank 3 (node1)"}));
}

TEST_F(Watchdogs, CountOnlyUnbrokenSilence) {
  restart(/*lost_host=*/0s);
  ranks[1].patient_call = "shutdown()";
  for (const int rank : {3, 0, 3, 0}) {
    ranks.at(rank).stopped = true;
    pass(1200s);
    ranks.at(rank).stopped = false;
    pass(100s);
  }
  EXPECT_FALSE(ranks[0].failure || ranks[1].failure);
  ranks[0].stopped = true;
  pass(2000s);
  ASSERT_TRUE(ranks[1].failure);
  EXPECT_TRUE(mentions(ranks[1].failure->what(), {"shutdown() is waiting, and rank 0 (node0)"}));
}

TEST_F(Watchdogs, NoticeALostHostWithinAMinute) {
  pass(100s);
  ranks[2].stopped = ranks[3].stopped = true;
  pass(30s);
  EXPECT_FALSE(ranks[0].lost);
  pass(15s);
  ASSERT_TRUE(ranks[0].lost);
  EXPECT_TRUE(mentions(ranks[0].lost->what(), {"rank 2 (node1)"}));
  for (const int rank : {0, 1}) {
    ASSERT_TRUE(ranks[rank].failure);
    EXPECT_STREQ(ranks[rank].failure->what(), ranks[0].lost->what());
  }
}

}  // namespace
}  // namespace halay::test
