// halay::elastic::run with real faults. tests/torch/elastic_trainer.cpp describes the events, and
// checks the samples and the weights.

#include <algorithm>
#include <csignal>

#include "tests/jobs/job.h"

namespace halay::test {
namespace {

Words elastic_ranks(int ranks, int least, const Words& command) {
  Words words = on_ranks(ranks, {"--min-np", std::to_string(least)});
  words.insert(words.end(), command.begin(), command.end());
  return words;
}

TEST(ElasticTraining, RunsInAFixedJob) {
  Job job(on_ranks(3, {HALAY_ELASTIC_TRAINER}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("with sizes 3, after 0 resets"), 3);
}

TEST(ElasticTraining, SurvivesKillsInBackwardAndInAccumulation) {
  Job job(elastic_ranks(
      3, 1, {HALAY_ELASTIC_TRAINER, "kill:0:2:backward", "kill:1:4:accumulation", "await:3:9"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("with sizes 3 2 "), 3) << job.output();
}

TEST(ElasticTraining, KeepsTheAccumulationOfAPlainOptimizer) {
  Job job(elastic_ranks(3, 2, {HALAY_ACCUMULATING_WORKER}));
  ASSERT_TRUE(succeeds(job, {"goes on with 2 ranks"}));
  EXPECT_EQ(job.count("the weights are right"), 3) << job.output();
}

TEST(ElasticTraining, SurvivesKillsInACommitAndInTheSyncAfterIt) {
  Job job(elastic_ranks(4, 2, {HALAY_ELASTIC_TRAINER, "kill:0:3:save", "kill:0:3:sync", "remake"}));
  ASSERT_TRUE(succeeds(job, {"with sizes 4 2"}));
}

// At step 5, one sample of the epoch is left.
TEST(ElasticTraining, SurvivesKillsAroundTheStepAndAtTheEnd) {
  Job job(elastic_ranks(3, 1, {HALAY_ELASTIC_TRAINER, "kill:2:5:step", "kill:0:5:after_step"}));
  ASSERT_TRUE(succeeds(job, {"with sizes 3 1"}));
  Job ending(elastic_ranks(3, 2, {HALAY_ELASTIC_TRAINER, "kill:1:18:end"}));
  ASSERT_TRUE(succeeds(ending));
  EXPECT_EQ(ending.count("with sizes 3, after 1 resets"), 2) << ending.output();
}

TEST(ElasticTraining, LetsAWorkerLeaveAtACommit) {
  Job job(elastic_ranks(3, 2, {HALAY_ELASTIC_TRAINER, "term:0:3:step", "await:2:4"}));
  ASSERT_TRUE(succeeds(job, {"with sizes 3 2"}));
}

TEST(ElasticTraining, EndsWithAnErrorOfItsOwn) {
  Job job(elastic_ranks(2, 1, {HALAY_ELASTIC_TRAINER, "throw:0:2:backward", "throw:1:2:backward"}));
  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(mentions(job.output(), {"the worker's own error"}));
}

// With three ranks, an epoch has six steps.
TEST(ElasticTraining, BringsANewcomerToTheCallThatTheJobIsIn) {
  for (const std::string source : {"top", "checkpoint", "state"}) {
    Job job(elastic_ranks(
        3, 2, {HALAY_ELASTIC_TRAINER, "epochs:" + source, "kill:1:13:step", "await:3:14"}));
    ASSERT_TRUE(succeeds(job)) << source;
    EXPECT_EQ(job.count("right on cpu with sizes 3"), 3) << job.output();
    EXPECT_EQ(job.count("skipped "), source == "top" ? 2 : 0) << job.output();
  }
}

TEST(ElasticTraining, RefusesANewcomerThatCannotReachTheCallOfTheJob) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"phases", "Give each call a position"},
      {"epochs:ahead", "is at position 2, but the others are still at 1"},
      {"epochs:short", "exited with code 0"}};
  for (const auto& [calls, error] : cases) {
    Job job(elastic_ranks(3, 2, {HALAY_ELASTIC_TRAINER, calls, "kill:1:7:step", "await:3:8"}));
    job.await(error);
    job.await("Round 4 goes on with 2 ranks");
  }
}

TEST(ElasticTraining, GivesANewcomerTheStatesOfEarlierCalls) {
  for (const std::string mode : {"kept", "dropped", "outliving", "resumed"}) {
    Job job(elastic_ranks(3, 3, {HALAY_PHASES_WORKER, mode}));
    ASSERT_TRUE(succeeds(job)) << mode;
    EXPECT_EQ(job.count("right as rank"), 3) << job.output();
    EXPECT_EQ(job.count("right as rank 0, resumed"), mode == "resumed" ? 1 : 0) << job.output();
    EXPECT_EQ(job.count("exited with code"), 0) << job.output();
  }
}

TEST(ElasticTraining, GrowsFromOneRank) {
  Job job(elastic_ranks(2, 1, {HALAY_ELASTIC_TRAINER, "kill:1:0:sync", "await:2:3"}));
  ASSERT_TRUE(succeeds(job, {"with sizes 1 2"}));
}

TEST(ElasticTraining, LeavesSurvivorsTheirOwnMomentsUnderAdasum) {
  Job job(elastic_ranks(3, 2, {HALAY_ELASTIC_ADASUM}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("all moments are right"), 3) << job.output();
  EXPECT_EQ(job.count("exited with"), 0) << job.output();  // The job would outlast a failed check.
}

#ifdef HALAY_EMULATED_TRAINER
TEST(ElasticTraining, SurvivesKillsOnEmulatedGpus) {
  Job job(elastic_ranks(
      3, 2, {HALAY_EMULATED_TRAINER, "kill:0:2:step", "await:3:4", "kill:1:6:backward"}));
  ASSERT_TRUE(succeeds(job, {"right on cuda with sizes 3 2 3"}));
}

TEST(ElasticTraining, SendsAnEarlierStateOnEmulatedGpus) {
  Job job(elastic_ranks(3, 3, {HALAY_EMULATED_PHASES, "kept"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count(" on cuda\n"), 3) << job.output();
  EXPECT_EQ(job.count("exited with code"), 0) << job.output();
}
#endif

TEST(ElasticTraining, AllocatesNothingInACommitAfterTheFirst) {
  const Words command{HALAY_ELASTIC_COMMITS, "3", "300"};
  Job fixed(on_ranks(1, command));
  ASSERT_TRUE(succeeds(fixed, {"and at most 0\n"}));
  EXPECT_GT(fixed.numbers_after("in the first commit:").at(0), 1000);
  // The engine keeps a few short lists for any op, and so for the vote. One tensor would take more.
  Job elastic(elastic_ranks(2, 1, command));
  ASSERT_TRUE(succeeds(elastic));
  EXPECT_LT(std::ranges::max(elastic.numbers_after("at least")), 128);
}

TEST(ElasticTraining, ExampleLearnsOnAfterAKill) {
  Job job(elastic_ranks(3, 2, {HALAY_BIN "/halay-elastic", "--epochs", "15"}));
  const int first = job.await_number("rank 0 of 3 is process");
  job.await("epoch 1:");
  kill(first, SIGKILL);
  ASSERT_TRUE(succeeds(job, {"rank 0 of 2 is process", "epoch 15:"}));
  EXPECT_LT(job.numbers_after(": loss").back(), 0.05);
}

}  // namespace
}  // namespace halay::test
