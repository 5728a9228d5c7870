// How an elastic job ends.

#include <gtest/gtest.h>

#include <csignal>

#include "support/text.h"
#include "tests/support/errors.h"
#include "tests/unit/launcher/elastic/model_job.h"

namespace halay::launcher::model {
namespace {

TEST(Coordinator, LetsTheUsersSignalReachAWaitingRankBeforeTheError) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(1s);
  job.coordinator.stop("a signal", job.now);
  job.run(1s);
  EXPECT_EQ(job.numbers(), Numbers{0});
  job.run(2s);
  EXPECT_TRUE(job.coordinator.is_done());
}

// Its workers never call init(). The first has been killed, and the other has taken in worker 2.
void replace_one_in_own_group(ModelJob& job) {
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}});
  job.run(100ms);
  for (const int number : {0, 1}) job.report(number, {"grouped"});
  job.kill(0);
  job.run(1s);
  for (const int number : {1, 2}) job.report(number, {"grouped"});
}

TEST(Coordinator, KeepsAWorkerThatAProgramHasTakenIntoItsOwnGroup) {
  ModelJob job(elastic_rules(2, 1, 2, true), {});
  replace_one_in_own_group(job);
  job.end(1, 0);
  job.run(60s);
  ASSERT_EQ(job.numbers(), (Numbers{2}));
  job.end(2, 0);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, EndsWhenAllOfAProgramsOwnGroupFail) {
  ModelJob job(elastic_rules(2, 1, 2, true), {});
  replace_one_in_own_group(job);
  job.fail(1, 3);
  EXPECT_EQ(job.verdict(), "");
  job.fail(2, 4);
  EXPECT_TRUE(test::mentions(job.verdict(), {"3: all ranks have failed. The first: rank 1 (a)"}));
}

TEST(Coordinator, LetsAWorkerLeaveAProgramsOwnGroup) {
  ModelJob job(elastic_rules(2, 1, 2, true), {});
  replace_one_in_own_group(job);
  job.workers.at(1).handles_sigterm = true;
  job.report(1, {"leaving"});
  job.run(20s);
  ASSERT_EQ(job.numbers(), (Numbers{1, 2}));  // It has the grace period to save.
  job.end(1, 0);
  job.fail(2, 4);
  EXPECT_TRUE(test::mentions(job.verdict(), {"4: all ranks have failed."}));
}

TEST(Coordinator, AdmitsNoNewcomerToASecondProgram) {
  ModelJob job(elastic_rules(2, 2, 3, true), {{"a", 2}});
  for (const int number : {0, 1}) job.workers.at(number).is_busy = true;
  for (const int number : {0, 1}) job.report(number, {"finish", "1 1"});
  job.report(0, {"init"});
  job.coordinator.set_hosts({{"a", 3}});
  job.run(1s);
  EXPECT_EQ(job.numbers(), (Numbers{0, 1}));
  for (const int number : {0, 1}) job.report(number, {"finish", "1 2"});
  for (const int number : {0, 1}) job.fail(number, 0);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, GivesUpOnFailuresWithNoCommitBetweenThem) {
  for (const auto& [status, limit] : {std::pair{W_EXITCODE(7, 0), 3}, {SIGKILL, 10}}) {
    ModelJob job(elastic_rules(12, 1, 12), {{"a", 12}});
    job.commits = false;
    int failures = 0;
    for (; job.verdict().empty() && failures < 11; ++failures) {
      job.end(failures == 0 ? 11 : job.ranks.back(), status);
      job.newcomers_are_busy = true;
      job.run(40ms);
    }
    EXPECT_EQ(failures, limit);
    EXPECT_TRUE(test::mentions(
        job.verdict(), {concat(limit == 3 ? 7 : 137, ": giving up after ", limit,
                               " failures with no commit between them. The first: rank 11")}));
  }
}

TEST(Coordinator, GivesTheLastCauseIfNoRankIsLeftToTellOfItsCommits) {
  ModelJob job(elastic_rules(3, 1, 3), {{"a", 3}});
  job.commits = false;
  job.newcomers_are_busy = true;
  for (const int number : {2, 1, 0}) {
    job.fail(number, 5 + number);
    job.run(40ms);
  }
  EXPECT_TRUE(test::mentions(job.verdict(), {"5: no rank is left", "exited with code 5"}));
}

TEST(FailureStreak, EndsALoopThatCommitsBeforeItsFailingStep) {
  FailureStreak streak;
  const Cause cause{"rank 0 exited with code 5", 5, false};
  for (int round = 0; round < 100; ++round) ASSERT_FALSE(streak.take_round(1 + round % 2, cause));
  int rounds = 1;
  while (!streak.take_round(1, cause) && rounds < 100) ++rounds;
  EXPECT_LE(rounds, 20);
}

TEST(Coordinator, FailsTheJobIfARankFailsAfterItsTraining) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  for (const int number : {0, 1}) job.report(number, {"finish", "1 1"});
  job.fail(1, 0);
  job.fail(0, 9);
  EXPECT_EQ(job.verdict(), "9: rank 0 (a) exited with code 9.");
}

TEST(Coordinator, DoesNotLetOthersWaitForARankThatHasExited) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  job.report(1, {"finalized"});
  job.fail(1, 0);
  EXPECT_EQ(job.workers.at(0).assignment->failure, "");
  job.report(0, {"finish", "1 1"});
  EXPECT_TRUE(
      test::mentions(job.verdict(), {"1: rank 1 (a) exited with code 0 while other ranks"}));
}

}  // namespace
}  // namespace halay::launcher::model
