// How jobs start, stall and end.

#include <csignal>

#include "tests/jobs/job.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

TEST(Start, AloneIsAWorldOfOneWithoutMpi) {
  Job job({scenario_program(), "hello"}, {"SLURM_NTASKS=4", "SLURM_PROCID=0"});
  EXPECT_EQ(job.output(), "rank 0 of 1 on local without MPI sum 1\n");
}

TEST(Start, RefusesToBeOneOfSeveralWorldsOfOne) {
  Job job({scenario_program(), "hello"}, {"SLURM_STEP_NUM_TASKS=4", "OMPI_MCA_btl=self"});
  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(mentions(job.output(), {"started 4 ranks (SLURM_STEP_NUM_TASKS), but MPI sees 1"}));
}

TEST(Start, RefusesAnAnnouncedJobWhoseRanksCannotMeet) {
  Job job({scenario_program(), "hello"}, {"WORLD_SIZE=4", "RANK=2"});
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.output(),
                       {"announce a job of 4 ranks", "MASTER_ADDR is not set", "halayrun -np 4"}));
  Job without_torch({scenario_program(), "hello"},
                    {"WORLD_SIZE=4", "RANK=2", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=1"});
  EXPECT_EQ(without_torch.status(), 1);
  EXPECT_TRUE(mentions(without_torch.output(), {"does not link halay::torch"}));
  for (const char* variable : {"WORLD_SIZE=4", "RANK=0"}) {
    Job alone({scenario_program(), "hello"}, {variable});
    EXPECT_TRUE(succeeds(alone, {"rank 0 of 1"}));
  }
}

TEST(End, ByAnUncaughtErrorShowsItsMessageAndNoBacktrace) {
  Job job(scenario(3, {"crash", "uncaught"}), {kShortGrace});
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.output(), {"not flushed yet", "the name has 5000 bytes"}));
  EXPECT_EQ(job.count("Signal") + job.count("terminate called"), 0) << job.output();
}

TEST(Start, TellsEveryRankOfABadOrConflictingSetting) {
  Job conflict(scenario(3, {"rank-setting", "HOROVOD_FUSION_THRESHOLD", "5"}));
  EXPECT_TRUE(succeeds(conflict));
  EXPECT_EQ(
      conflict.count(R"(HALAY_FUSION_THRESHOLD is "33554432" on ranks 0, 2, but "5" on rank 1)"),
      3);
  Job bad(scenario(3, {"rank-setting", "HALAY_CACHE_CAPACITY", "many"}));
  EXPECT_TRUE(succeeds(bad));
  EXPECT_EQ(bad.count(R"(rank 1: HALAY_CACHE_CAPACITY is "many")"), 3);
}

TEST(Start, FallsBackToMpiOnAllRanksIfOneLacksSharedMemory) {
  Job job(scenario(3, {"no-shared-memory"}));
  EXPECT_TRUE(succeeds(job, {"On rank 1: ", "/dev/shm", "No space left"}));
  EXPECT_EQ(job.count("no shared memory"), 1);
  EXPECT_EQ(job.count(runs_without_mpi() ? "on socket without MPI sum 6" : "on mpi with MPI sum 6"),
            3);
}

TEST(Threads, LeaveMpiToAnApplicationThatOwnsIt) {
  for (const char* shutdown : {"explicit", "implicit"}) {
    Job job(scenario(2, {"own-mpi", shutdown}));
    EXPECT_TRUE(succeeds(job, {"run 2 sum 3", "three runs succeeded", "MPI counts 2",
                               "a late op caught halay: the runtime has been shut down",
                               "a late init caught halay: init() was called after MPI_Finalize"}));
  }
  Job job(scenario(2, {"own-mpi", "single"}));
  EXPECT_TRUE(succeeds(job, {"three runs caught", "MPI_THREAD_MULTIPLE", "MPI counts 2"}));
}

TEST(Threads, StartAgainAfterAShutdown) {
  Job job(scenario(3, {"restart"}));
  EXPECT_TRUE(succeeds(job, {"an early op caught halay: call halay::init() first"}));
  EXPECT_EQ(job.count("old 6 new 6"), 3);
}

TEST(Threads, FreeTheirSharedMemoryAtAShutdownOrAFailure) {
  for (const std::string how : {"succeed", "fail"}) {
    Job job(scenario(3, {"restart-often", how}), how == "fail" ? stall_limits("1") : Words{});
    EXPECT_TRUE(succeeds(job));
    EXPECT_EQ(job.count("running with 2 segments, sum 6"), 9) << job.output();
    // The rings stay until the shutdown, which the ranks agree on through them.
    EXPECT_EQ(job.count("failed with 1 segments"), how == "fail" ? 9 : 0);
    EXPECT_EQ(job.count("shut down with 0 segments"), 9);
  }
}

TEST(Threads, ReportDifferentNamesAndThenFailEveryOp) {
  for (const char* backend : {"HALAY_CPU_OPERATIONS=shm", "HALAY_CPU_OPERATIONS=mpi"}) {
    Words settings = stall_limits("2");
    settings.emplace_back(backend);
    Job job(scenario(3, {"stall", "never"}), settings);
    EXPECT_TRUE(succeeds(job, {R"(which last submitted "b/w"; ranks 0-1 have it.)",
                               R"(last submitted "a/w"; rank 2 has it.)", "rank 0 caught",
                               "rank 1 caught", "rank 2 caught"}));
    EXPECT_EQ(job.count("the next op caught"), 3);
    EXPECT_EQ(job.count("Giving up"), 6);
    EXPECT_GT(job.count("Every rank must submit"), 6) << "no warning came before the failure";
  }
}

TEST(Threads, WarnOfALateRankAndGoOn) {
  Job job(scenario(3, {"stall", "late"}), stall_limits("30"));
  EXPECT_TRUE(succeeds(job, {R"(halay: allreduce "a/w" has waited)", "for rank 2 ("}));
  EXPECT_EQ(job.count("sum 6"), 3);
  EXPECT_EQ(job.count("the next op succeeded"), 3);
}

TEST(Threads, NameARankThatLeftEarly) {
  Job job(scenario(3, {"early-exit"}));
  EXPECT_TRUE(succeeds(job, {"which has left the job", "call halay::join()", "share that"}));
  EXPECT_EQ(job.count(R"(caught halay: allreduce "step" needs rank 1 ()"), 2);
}

TEST(Threads, WaitAtExitWithoutALimit) {
  Job job(scenario(3, {"slow-exit"}),
          {"HALAY_STALL_CHECK_TIME_SECONDS=1.5", "HALAY_STALL_SHUTDOWN_TIME_SECONDS=1.5"});
  EXPECT_TRUE(succeeds(job, {"rank 0 sum 6", "rank 2 sum 6", "checkpoint saved"}));
  EXPECT_EQ(job.count("halay:"), 0);
}

TEST(Threads, TellAllRanksWhenOneCannotGoOn) {
  Job job(scenario(3, {"allocation-fails"}), {}, 20s);
  EXPECT_NE(job.status(), 0) << "with data abandoned, MPI cannot be finalized";
  EXPECT_EQ(job.count("cannot go on: std::bad_alloc"), 3) << job.output();
  EXPECT_EQ(job.count("caught halay: rank 1 ("), 3);
}

TEST(Stall, CountsForASpeculativeOpOnlyOnceItIsAwaited) {
  Job job(scenario(2, {"speculate"}), stall_limits("1"));
  EXPECT_TRUE(succeeds(job, {R"(waiting caught halay: allreduce "alone" has waited)"}));
  EXPECT_EQ(job.count("sum 2"), 2);
  EXPECT_EQ(job.count("\"early\" has waited"), 0);
}

TEST(Stall, NamesAStoppedRank) {
  for (const Words& how :
       {Words{"stop", "2", "before"}, {"stop", "1", "during"}, {"stop", "0", "during"}}) {
    Job job(scenario(3, how), stall_limits("1.5"));
    EXPECT_NE(job.status(), 0);
    EXPECT_TRUE(mentions(
        job.output(), {"\"w\" has waited", "rank " + how[1] + " (", "not respond", "Giving up"}));
  }
}

void expect_nothing_left(Job& job) {
  const std::vector<double> pids = job.numbers_after("pid ");
  EXPECT_EQ(pids.size(), 3) << job.output();
  for (const double number : pids) {
    const auto pid = static_cast<pid_t>(number);
    EXPECT_TRUE(soon([&] { return !is_running(pid); }));
    for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
      EXPECT_FALSE(
          file.path().filename().string().starts_with("halay-" + std::to_string(pid) + '-'));
    }
  }
}

TEST(End, ComesSoonAfterARankFails) {
  for (const auto& [how, status] :
       {std::pair{"exit", 3}, {"throw", 128 + SIGABRT}, {"kill", 128 + SIGKILL}}) {
    Job job(scenario(3, {"crash", how}), {kShortGrace}, 15s);
    EXPECT_EQ(job.status(), status) << job.output();
    EXPECT_TRUE(mentions(job.last_line(),
                         {"halayrun: rank 1 (", "failed first",
                          status == 3 ? "code 3" : "signal " + std::to_string(status - 128)}));
    expect_nothing_left(job);
  }
}

TEST(End, IsNotHeldUpByABlockedThreadOrAnInterruptedOp) {
  for (const char* how : {"thread", "signal", "both"}) {
    Job job(scenario(2, {"awkward-exit", how}), {kShortGrace}, 15s);
    EXPECT_EQ(job.status(), 3) << job.output();
    EXPECT_TRUE(mentions(job.output(), {"halay: rank 1 (", "exits with status 3"}));
    EXPECT_EQ(job.count("still in a buffer"), 1) << how << '\n' << job.output();
  }
}

TEST(End, AfterAFailureWaitsOnlyForRanksThatKnowOfIt) {
  Job saving(scenario(2, {"late-after-failure", "saving"}), stall_limits("0.5"));
  Job stuck(scenario(2, {"late-after-failure", "stuck"}), stall_limits("0.5"));
  EXPECT_TRUE(succeeds(saving, {"rank 0 caught", "rank 1 caught"}));
  EXPECT_EQ(saving.count("without the others"), 0);
  EXPECT_EQ(saving.count("ended"), 2);
  EXPECT_TRUE(succeeds(stuck, {"rank 1 shuts down without the others"}));
  EXPECT_EQ(stuck.count("ended"), 2);
}

TEST(End, OfAHostFailsTheOpsAndDoesNotHangTheApplicationsOwnFinalize) {
  Job job(scenario(3, {"lose-host"}), {"HALAY_LOST_HOST_TIME_SECONDS=2"});
  EXPECT_EQ(job.status(), 1) << job.output();
  for (const char* rank : {"rank 0", "rank 1"}) {
    EXPECT_TRUE(mentions(job.output(),
                         {rank + std::string(" caught halay: rank 0 has not heard from rank 2")}));
  }
  EXPECT_EQ(job.count("still in a buffer"), 2) << job.output();
}

TEST(End, ComesSoonAfterASignalToTheLauncher) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    Job job(scenario(3, {"crash", "sleep"}), {}, 15s);
    job.await("all ranks are up");
    kill(job.pid(), signal);
    EXPECT_EQ(job.status(), 128 + signal);
    expect_nothing_left(job);
  }
}

TEST(End, ComesQuietlyAfterASignalToTheWholeGroup) {
  Words command = scenario(3, {"crash", "sleep"});
  command.insert(command.begin(), "setsid");
  Job job(command, {}, 15s);
  job.await("all ranks are up");
  kill(-job.pid(), SIGINT);
  EXPECT_EQ(job.status(), 128 + SIGINT);
  EXPECT_EQ(job.count("ctrl-c again"), 0);
  expect_nothing_left(job);
}

TEST(Fork, ChildrenCannotDisturbTheirRank) {
  Job job(scenario(2, {"fork"}));
  EXPECT_TRUE(succeeds(job, {"child of rank 1 caught halay: this process is a fork"}));
  EXPECT_EQ(job.count("child status 0\n"), 4);
  EXPECT_EQ(job.count("parent sum 3"), 2);
}

// CPU time, which a busy machine does not inflate as it does wall time.
TEST(Resources, StayQuietWhileIdleOrWaiting) {
  for (const char* backend : {"HALAY_CPU_OPERATIONS=shm", "HALAY_CPU_OPERATIONS=mpi"}) {
    Job job(scenario(2, {"idle"}), {backend});
    ASSERT_TRUE(succeeds(job, {"idle percent", "waiting percent"}));
    for (const double percent : job.numbers_after("idle percent")) EXPECT_LT(percent, 2) << backend;
    for (const double percent : job.numbers_after("waiting percent"))
      EXPECT_LT(percent, 5) << backend;
  }
}

TEST(Resources, AreNotLeakedByDroppedOrFailedHandles) {
  Job job(scenario(2, {"drop-handles"}));
  ASSERT_TRUE(succeeds(job, {"bytes for each op"}));
  for (const double bytes : job.numbers_after("bytes for each op")) EXPECT_LT(bytes, 8);
}

}  // namespace
}  // namespace halay::test
