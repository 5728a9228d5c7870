#include "support/cores.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

TEST(Join, NeverTimesOutAndIsNotBlamedForAStall) {
  Job job(scenario(3, {"slow-join"}), stall_limits("3"));
  EXPECT_TRUE(
      succeeds(job, {R"(allreduce "late" has waited)", "for rank 2 (", "; rank 1 has it."}));
  EXPECT_EQ(job.count("sum 5"), 2);
  EXPECT_EQ(job.count("last 1"), 3);
  EXPECT_EQ(job.count("join has waited"), 0);
}

TEST(Threads, FailAJoinButNoOtherSetForARankThatHasLeft) {
  Job job(scenario(3, {"join-and-leave"}));
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("join caught halay: join needs rank 1 ("), 2);
  EXPECT_EQ(job.count("the rest's sum 4"), 2);
  EXPECT_EQ(job.count("a change caught"), 2);
}

TEST(Threads, SubmitNothingWhileAnotherIsInAJoin) {
  Job job(scenario(2, {"submit-during-join"}));
  EXPECT_TRUE(
      succeeds(job, {"the other thread caught", "another thread of this rank is in join()"}));
  EXPECT_EQ(job.count("sum 3"), 2);
}

TEST(Stall, InAProcessSetNamesOnlyItsMembers) {
  Job job(scenario(3, {"stall-in-set"}), stall_limits("30"));
  EXPECT_TRUE(succeeds(
      job, {R"(allreduce "w" of process set 1 has waited)", "for rank 2 (", "; rank 1 has it."}));
  EXPECT_EQ(job.count("sum 5"), 2);
}

TEST(Stall, InAJoinOrAShutdownEndsTheJobIfARankIsStopped) {
  Job joining(scenario(3, {"stop-before", "join", "2"}), stall_limits("1"));
  Job leaving(scenario(3, {"stop-before", "shutdown", "0"}), stall_limits("1"));
  EXPECT_NE(joining.status(), 0);
  EXPECT_TRUE(mentions(joining.output(), {"join caught halay: join() waits for rank 2 ("}));
  EXPECT_NE(leaving.status(), 0);
  EXPECT_TRUE(mentions(leaving.output(), {"failure: shutdown() is waiting, and rank 0 ("}));
}

TEST(Sets, ThatOneRankCannotBuildFailAllRanks) {
  Job job(scenario(3, {"unbuildable-set"}));
  EXPECT_EQ(job.count("cannot go on: MPI_Isend with rank 0 failed"), 3) << job.output();
}

TEST(Start, AmongSomeOfMpisRanksMakesAJobOfThose) {
  Job job(scenario(3, {"among"}));
  EXPECT_TRUE(succeeds(
      job, {"listed 2 is 0 with sum 3\n", "listed 0 is 1 with sum 3", "listed 1 is 0 with sum 1",
            "split 1 is 1 with sum 3", "split 2 is 0 with sum 1", "among them the caller's, 2"}));
  EXPECT_EQ(job.count("the communicator is null"), 3);
  EXPECT_EQ(job.count("rank 0 has listed {0, 2}"), 2) << job.output();
  EXPECT_EQ(job.count("running among other members"), 3);
}

TEST(Start, SharesACoreAmongAllRanksOfTheMachine) {
  Job job(scenario(3, {"one-core", std::to_string(allowed_cpus(0).front())}));
  EXPECT_EQ(job.count("this rank has 1/3 of a core"), 3) << job.output();
}

TEST(Start, DoesNotReadTheEnvironmentWhileItChanges) {
  // The slow start brings a report, which looks for the missing ranks by their variables.
  Job job(under_mpirun(3, {"env", "FAULTY_SETENV=slow", concat("LD_PRELOAD=", HALAY_FAULTY_SYSTEM),
                           "HALAY_STALL_CHECK_TIME_SECONDS=0.1", "HALAY_TIMELINE=trace.json",
                           scenario_program(), "hello"}));
  EXPECT_TRUE(succeeds(job, {"init() has waited", "rank 2 of 3", "sum 6"}));
}

TEST(Start, CountsOneCoreIfTheSystemHidesThem) {
  Job job({"env", "FAULTY_CORES=hidden", std::string("LD_PRELOAD=") + HALAY_FAULTY_SYSTEM,
           scenario_program(), "one-core", std::to_string(allowed_cpus(0).front())});
  EXPECT_TRUE(succeeds(job, {"this rank has 1/1 of a core"}));
}

}  // namespace
}  // namespace halay::test
