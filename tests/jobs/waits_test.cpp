// The waits before an engine's start and after its end, and hosts that lack something.

#include <list>
#include <nlohmann/json.hpp>

#include "launcher/base/strings.h"
#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

TEST(Init, UnderMpirunNamesTheRankThatIsMissingAndGivesUp) {
  for (const auto& [instead, state] :
       {std::pair{"sleep 100", "has not called it"}, {"kill -STOP $$", "is stopped"}}) {
    const std::string script =
        concat("[ $OMPI_COMM_WORLD_RANK = 1 ] && ", instead, "; exec \"$0\" hello");
    Job job(under_mpirun(3, {"sh", "-c", script, scenario_program()}), stall_limits("3"));
    EXPECT_NE(job.status(), 0);
    EXPECT_TRUE(mentions(
        job.output(),
        {"halay: init() has waited", concat("for rank 1, which ", state, ".\n       Giving up")}));
  }
}

TEST(Init, CanBeTriedAgainAfterItsTimeout) {
  Job job(under_mpirun(3, {scenario_program(), "retry-init", "late"}), stall_limits("3"));
  EXPECT_TRUE(succeeds(job, {"init caught halay: init() has waited"}));
  EXPECT_EQ(job.count("sum 6"), 3);
}

TEST(Init, TakesTheVariablesAsTheyAreWhenItIsTriedAgain) {
  Job job(under_mpirun(3, {scenario_program(), "raise-limit"}), stall_limits("1"));
  EXPECT_TRUE(succeeds(job, {"init caught halay: init() has waited"}));
  EXPECT_EQ(job.count("sum 6"), 3);
}

TEST(Init, ThatWasGivenUpLetsTheProgramFinalizeMpiAndSave) {
  std::list<Job> jobs;
  for (const char* start : {"first", "second", "list"}) {
    jobs.emplace_back(under_mpirun(3, {scenario_program(), "finalize-after-timeout", start}),
                      stall_limits("3"));
  }
  for (Job& job : jobs) {
    EXPECT_EQ(job.status(), 1) << job.output();
    EXPECT_TRUE(mentions(job.output(), {"init caught halay: init() has waited",
                                        "called after MPI_Finalize", "rank 0 has saved"}));
    EXPECT_EQ(job.count("a thread still runs in MPI"), 0);
  }
}

TEST(Init, AmongDifferentListsGivesBothOrNamesWhoIsAwaited) {
  Words settings = stall_limits("6");
  settings.emplace_back("HALAY_GRACE_PERIOD=0");
  Job plain(under_mpirun(3, {scenario_program(), "list-differently"}), settings);
  Job supervised(scenario(3, {"list-differently"}), settings);
  for (Job* job : {&plain, &supervised}) {
    EXPECT_EQ(job->status(), 1);
    EXPECT_EQ(job->count("rank 0 has listed {0, 1}, rank 1 has {0, 1, 2}"), 2) << job->output();
    EXPECT_TRUE(mentions(job->output(), {"rank 2 caught halay: init() has waited",
                                         "for rank 0 to meet all of init_among's list {0, 1, 2}"}));
  }
}

TEST(Init, InAChildOfARankMakesAJobOfOneAndLeavesTheTimelineAlone) {
  for (const Words& command :
       {scenario(3, {"start-children"}), under_mpirun(3, {scenario_program(), "start-children"})}) {
    Job job(command, {"HALAY_TIMELINE=t.json"});
    EXPECT_TRUE(succeeds(job, {"children gave 0"}));
    EXPECT_EQ(job.count("rank 0 of 1 on local without MPI sum 1"), 3) << job.output();
    EXPECT_EQ(job.count("was started by rank 0"), 3);
    EXPECT_EQ(job.count("sum 6"), 3);
    const nlohmann::json trace = nlohmann::json::parse(read_file(job.folder() / "t.json"));
    EXPECT_TRUE(mentions(trace.dump(), {"\"ranks\":3"}));
    EXPECT_FALSE(mentions(trace.dump(), {"\"ranks\":1"}));
  }
}

const char* wait_at_end() {
  return runs_without_mpi() ? "the end of the job has waited" : "MPI_Finalize has waited";
}

// The four ways to get to MPI_Finalize, side by side, or the one way without MPI.
std::list<Job> lingering_jobs(const std::string& how) {
  std::list<Job> jobs;
  if (runs_without_mpi()) {
    jobs.emplace_back(scenario(2, {"linger", how}), stall_limits("1"));
    return jobs;
  }
  for (const Words& arguments : {Words{"linger", how}, {"linger", how, "own-mpi"}}) {
    Words command{scenario_program()};
    launcher::append(command, arguments);
    jobs.emplace_back(under_mpirun(2, command), stall_limits("3"));
    jobs.emplace_back(on_ranks(2, command), stall_limits("3"));
  }
  return jobs;
}

TEST(Finalize, NamesAStoppedRankAndGivesUp) {
  for (Job& job : lingering_jobs("stop")) {
    EXPECT_EQ(job.status(), 1) << job.output();
    EXPECT_TRUE(mentions(job.output(), {wait_at_end(), "for rank 1", "stopped.", "Giving up",
                                        "another rank is through"}));
  }
}

TEST(Finalize, NamesARankThatStillWorksAndWaitsForIt) {
  for (Job& job : lingering_jobs("work")) {
    EXPECT_TRUE(succeeds(job, {"for rank 1", "the last rank has saved"}));
    EXPECT_EQ(job.count(wait_at_end()), 1) << job.output();
  }
}

TEST(Threads, FinishAChangeOfSetsWhoseWaitIsInterrupted) {
  Job job(scenario(3, {"interrupt-changes"}));
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("the change caught halay: Ctrl-C"), 2) << job.output();
  EXPECT_EQ(job.count("set 1 sum 4"), 2);
  EXPECT_EQ(job.count("removed has id -1, next has id 2"), 3);
  EXPECT_EQ(job.count("sum 6"), 3);
}

Words after(const std::string& preparation, const Words& command) {
  Words words{"sh", "-ec", preparation + "; exec \"$@\"", "sh"};
  launcher::append(words, command);
  return words;
}

TEST(Shortage, OfDescriptorsIsNamedInTheLastLine) {
  for (const Words& command :
       {after("ulimit -n 8", scenario(3, {"hello"})), after("ulimit -n 24", scenario(3, {"hello"})),
        after("ulimit -n 64", scenario(20, {"hello"})), scenario(3, {"lack-descriptors"})}) {
    Job job(command);
    EXPECT_EQ(job.status(), 1);
    EXPECT_TRUE(mentions(job.last_line(), {"too few file descriptors", "ulimit -n"}))
        << job.output();
  }
  // A soft limit is raised for mpirun, but not for the ranks.
  Job job(after("ulimit -Sn 30", on_ranks(3, {"sh", "-c", "echo limit $(ulimit -n)"})));
  EXPECT_EQ(job.count("limit 30\n"), 3) << job.output();
}

class Mounts : public testing::Test {
 protected:
  void SetUp() override {
    if (Job({"unshare", "--mount", "true"}).status() != 0) GTEST_SKIP() << "needs root";
  }

  static Words in_own_view(const std::string& preparation, const Words& command) {
    Words words{"unshare", "--mount"};
    launcher::append(words, after(preparation, command));
    return words;
  }
};

TEST_F(Mounts, WithoutRoomForTemporaryFilesAreNamedInTheLastLine) {
  for (const char* options : {"size=64k", "ro", "nr_inodes=4"}) {
    Job job(
        in_own_view(concat("mkdir t; mount -t tmpfs -o ", options, " none t; export TMPDIR=$PWD/t"),
                    scenario(3, {"hello"})));
    EXPECT_EQ(job.status(), 1);
    EXPECT_TRUE(mentions(job.last_line(), {"temporary files", "Set TMPDIR"})) << job.output();
  }
}

TEST_F(Mounts, WithLittleSharedMemoryStillRunAJob) {
  const std::string mount = "mount -t tmpfs -o size=16m none /dev/shm";
  const std::string fill = mount + "; head -c 16M /dev/zero >/dev/shm/full";
  for (const auto& [preparation, backend] : {std::pair{mount, "shm"},
                                             {fill, "mpi"},
                                             {mount + "; mount -o remount,ro /dev/shm", "mpi"}}) {
    for (const Words& command :
         {scenario(3, {"hello"}), under_mpirun(3, {scenario_program(), "hello"})}) {
      Job job(in_own_view(preparation, command));
      EXPECT_TRUE(succeeds(job));
      EXPECT_EQ(job.count(concat("on ", backend, " with MPI sum 6")), 3) << job.output();
    }
  }
}

TEST_F(Mounts, WhoseSharedMemoryFillsUpLaterStillRunAJob) {
  Job job(
      in_own_view("mount -t tmpfs -o size=80m none /dev/shm", scenario(3, {"fill-shared-memory"})),
      {"HALAY_TIMELINE=t.json"});
  EXPECT_TRUE(succeeds(job, {"no shared memory"}));
  EXPECT_EQ(job.count("the set's sum 4"), 2);
}

// Open MPI's id of a job is a hash of mpirun's process id, which the namespaces make equal.
TEST_F(Mounts, ThatServeTwoMpiJobsWithOneIdKeepThemApart) {
  const std::string script = R"(
    mount -t tmpfs none /dev/shm
    mkdir first.tmp second.tmp
    alone="unshare --pid --fork --kill-child --mount-proc"
    TMPDIR=$PWD/first.tmp $alone "$@" first second &
    until [ -e $AWAITED ]; do sleep 0.01; done
    TMPDIR=$PWD/second.tmp $alone "$@" second first
    wait $!)";
  const Words halayrun = scenario(3, {"meet-another-job"});
  const Words mpirun = under_mpirun(3, {scenario_program(), "meet-another-job"});
  // The second job starts once the first is running, or at the same moment.
  for (const auto& [launch, awaited] : {std::pair{halayrun, "AWAITED=first"},
                                        {mpirun, "AWAITED=first"},
                                        {halayrun, "AWAITED=."},
                                        {mpirun, "AWAITED=."}}) {
    Words command{"unshare", "--mount", "sh", "-ec", script, "sh"};
    launcher::append(command, launch);
    Job job(command, {"HALAY_CPU_OPERATIONS=mpi", awaited});
    ASSERT_TRUE(succeeds(job));
    EXPECT_EQ(job.count("total 600\n"), 6) << job.output();
    const std::string output = job.output();
    const std::size_t line = output.find("segment ");
    ASSERT_NE(line, std::string::npos) << output;
    EXPECT_EQ(job.count(output.substr(line, output.find('\n', line) - line)), 2) << output;
  }
}

// Ranks cannot see each other's processes here, and so need a segment with a name.
TEST_F(Mounts, ThatHideTheOtherRanksLeaveNoSegmentBehind) {
  const std::string script = "mount -t tmpfs none /dev/shm; \"$@\"; ls /dev/shm";
  Words command{"unshare", "--mount", "sh", "-ec", script, "sh"};
  launcher::append(command, on_ranks(3, {"unshare", "--mount", "sh", "-ec",
                                         "mount -t tmpfs none /proc/$$/fd; exec \"$0\" hello",
                                         scenario_program()}));
  Job job(command);
  EXPECT_EQ(job.count("on shm with MPI sum 6"), 3) << job.output();
  EXPECT_EQ(job.count("halay"), 0);
}

}  // namespace
}  // namespace halay::test
