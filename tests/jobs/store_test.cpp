// Jobs whose ranks meet through a store.

#include <csignal>
#include <list>

#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

struct Layout {
  std::string transport, backend;
  Words hosts;  // By rank.

  friend std::ostream& operator<<(std::ostream& out, const Layout& layout) {
    return out << layout.transport;
  }
};

class StoreJob : public testing::TestWithParam<Layout> {
 protected:
  void SetUp() override {
    if (GetParam().transport == "ucx" && !HALAY_WITH_UCX) GTEST_SKIP() << "needs a build with UCX";
  }

  // Three processes that no launcher has started.
  std::list<Job> start(const std::string& name) const {
    std::list<Job> ranks;
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back(Words{scenario_program(), name, store.path(), std::to_string(rank), "3"},
                         Words{"HALAY_HOST_ID=" + GetParam().hosts[rank]});
    }
    return ranks;
  }

  static std::string hello(int rank) {
    return concat("rank ", rank, " of 3 on ", GetParam().backend, " over ", GetParam().transport,
                  " without MPI sum 6\n");
  }

  Scratch store;
};

TEST_P(StoreJob, StartsAgainAndAgainAndLeavesTheProcessAsItWas) {
  int rank = 0;
  for (Job& job : start("store-again")) {
    const std::string twice = hello(rank) + hello(rank);
    EXPECT_EQ(job.output(), twice + twice + "as before\n");
    EXPECT_EQ(job.status(), 0);
    ++rank;
  }
}

// Nobody waits for the dead rank before the others have ended, so it stays a zombie.
TEST_P(StoreJob, NoticesAKilledRankWhoseChildLivesAndStartsAnewOnItsKeys) {
  std::list<Job> ranks = start("store-kill");
  for (Job* survivor : {&ranks.front(), &*std::next(ranks.begin())}) {
    EXPECT_TRUE(succeeds(*survivor, {"aborted: ", "rank 2 (a) is lost"}));
  }
  const pid_t child = ranks.back().await_number("child ");
  ASSERT_TRUE(is_running(child));
  kill(child, SIGKILL);

  int rank = 0;
  for (Job& job : start("store-hello")) {
    EXPECT_EQ(job.output(), hello(rank++) + "the start succeeded\n");
    EXPECT_EQ(job.status(), 0);
  }
}

TEST_P(StoreJob, AForkStartsItsOwnAndLeavesItsParentsAlone) {
  int rank = 0;
  for (Job& job : start("store-fork")) {
    EXPECT_TRUE(succeeds(job, {hello(rank++)}));
    // UCX has one thread for the whole process, which a fork lacks.
    const int refused = GetParam().transport == "ucx" ? 1 : 0;
    EXPECT_EQ(job.count("its parent was using UCX"), refused) << job.output();
    EXPECT_EQ(job.count("child's sum 6\n"), 2 - refused) << job.output();
    EXPECT_EQ(job.count("caught halay: this process is a fork of a rank"), 4) << job.output();
    EXPECT_EQ(job.count("child's status 0\n"), 2) << job.output();
  }
}

INSTANTIATE_TEST_SUITE_P(Over, StoreJob,
                         testing::Values(Layout{"socket", "shm", {"a", "a", "a"}},
                                         Layout{"ucx", "shm+ucx", {"a", "b", "a"}}));

TEST(StoreVote, ChoosesMpiOnlyIfAllAreItsVeryRanks) {
  const Scratch store;
  const auto with_rank = [&](const std::string& rank) {
    return on_ranks(2, {"sh", "-c", concat(R"(exec "$0" store-hello "$1" $(()", rank, ")) 2"),
                        scenario_program(), store.path()});
  };
  Job same(with_rank("PMIX_RANK"));
  EXPECT_TRUE(succeeds(same, {"rank 1 of 2 on shm over mpi with MPI sum 3"}));
  Job reversed(with_rank("1 - PMIX_RANK"));
  EXPECT_TRUE(succeeds(reversed, {"rank 1 of 2 on shm over socket without MPI sum 3"}));
}

TEST(StoreVote, DoesNotChooseMpiUnderAnSrunThatCannotStartIt) {
  const Scratch store;
  std::list<Job> ranks;
  for (const std::string rank : {"0", "1"}) {
    ranks.emplace_back(Words{scenario_program(), "store-hello", store.path(), rank, "2"},
                       Words{"SLURM_STEP_NUM_TASKS=2", "SLURM_PROCID=" + rank});
  }
  for (Job& job : ranks) EXPECT_TRUE(succeeds(job, {"over socket without MPI sum 3"}));
}

}  // namespace
}  // namespace halay::test
