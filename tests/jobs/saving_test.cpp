// The time that ranks get to save, after a signal or a failure.

#include <csignal>

#include "launcher/base/strings.h"
#include "runtime/core/processes.h"
#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

// Jobs that must not wait for their grace period get one that is longer than their test's limit.
constexpr const char* kEndlessGrace = "HALAY_GRACE_PERIOD=1000";

Words preceded(Words first, const Words& rest) {
  launcher::append(first, rest);
  return first;
}

TEST(Saving, FollowsEachSignalWithCollectivesAndOutput) {
  for (const auto& [sent, handled] :
       {std::pair{SIGTERM, SIGTERM}, {SIGHUP, SIGTERM}, {SIGINT, SIGTERM}, {SIGINT, SIGINT}}) {
    Job job(
        preceded({"env", "--default-signal"}, scenario(3, {"preempt", std::to_string(handled)})));
    job.await("all ranks are up");
    kill(job.pid(), sent);
    EXPECT_EQ(job.status(), 128 + sent);
    EXPECT_EQ(job.count("has saved"), 3) << job.output();
    EXPECT_EQ(job.count("sum 6"), 3);
  }
}

TEST(Saving, SurvivesASigtermToEveryProcess) {
  Job job(scenario(3, {"preempt", std::to_string(SIGTERM)}));
  job.await("all ranks are up");
  for (const pid_t pid : descendants_of(job.pid())) kill(pid, SIGTERM);
  kill(job.pid(), SIGTERM);
  EXPECT_EQ(job.status(), 128 + SIGTERM);
  EXPECT_EQ(job.count("sum 6"), 3) << job.output();
  EXPECT_EQ(job.count("twice"), 0);
}

TEST(Saving, FollowsASigtermToMpirun) {
  Job job(scenario(2, {"preempt", std::to_string(SIGTERM)}));
  job.await("all ranks are up");
  kill(descendants_of(job.pid()).front(), SIGTERM);
  EXPECT_EQ(job.count("sum 3"), 2) << job.output();
}

TEST(Saving, GoesOnBehindWrappersWithOneSignalAndWithoutTheirNextCommand) {
  for (const auto& [script, signal] :
       {std::pair{R"(sleep 100 & "$0" preempt 15 | (cat; sleep 1.5; echo filtered))", SIGTERM},
        {R"(timeout 100 "$0" preempt 15 && exit)", SIGTERM},
        {R"("$0" preempt 15 & trap 'kill $!; wait; exit' TERM; wait)", SIGTERM},
        {R"("$0" preempt 2)", SIGINT}}) {
    const std::string command = concat(script, "; echo the script went on");
    Job job(preceded({"env", "--default-signal"},
                     on_ranks(2, {"bash", "-c", command, scenario_program()})),
            {kEndlessGrace});
    job.await("all ranks are up");
    kill(job.pid(), SIGUSR1);  // It must not end the wrappers.
    job.await("halay: rank 1 (");
    kill(job.pid(), signal);
    EXPECT_EQ(job.count("sum 3"), 2) << script << '\n' << job.output();
    EXPECT_EQ(job.count("went on") + job.count("twice"), 0) << script << '\n' << job.output();
    EXPECT_EQ(job.count("filtered"), mentions(script, {"filtered"}) ? 2 : 0);
  }
}

TEST(Saving, IncludesAnUploadThatTheHandlerStartsAndNamesARankThatFailsInIt) {
  Job job(on_ranks(
      1,
      {"sh", "-c", "trap '(sleep 1.5; echo uploaded) & exit 7' TERM; sleep 100 & echo up; wait"}));
  job.await("up");
  kill(job.pid(), SIGTERM);
  EXPECT_EQ(job.count("uploaded"), 1) << job.output();
  EXPECT_TRUE(mentions(job.last_line(), {"rank 0 (", "exited with code 7"}));
}

TEST(Saving, FollowsACrashBehindAScriptThatGoesOn) {
  Job job(on_ranks(3, {"sh", "-c", "\"$0\" outlive kill || until [ -e seen ]; do sleep 0.05; done",
                       scenario_program()}));
  job.await("rank 0 has saved");
  job.folder().write("seen", "");
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.last_line(), {"rank 1 (", "the process that called init() has ended"}));
}

Words stubborn_ranks(const Words& options) {
  return preceded({"env", "--default-signal"},
                  on_ranks(2, preceded(options, {"sh", "-c",
                                                 "trap '' TERM INT; echo up $HALAYRUN_RANK;"
                                                 "sleep 100 & echo pid $!; wait"})));
}

TEST(Saving, EndsWithTheGracePeriodOrASecondCtrlC) {
  Job limited(stubborn_ranks({"--grace-period", "0.5"})),
      impatient(stubborn_ranks({}), {kEndlessGrace});
  for (Job* job : {&limited, &impatient}) {
    job->await("up 0");
    job->await("up 1");
    kill(job->pid(), SIGINT);
  }
  impatient.await("Ctrl-C ends the job at once");
  kill(impatient.pid(), SIGINT);
  EXPECT_TRUE(mentions(limited.output(), {"killing ranks 0-1 (", "after 0.5 s. --grace-period"}));
  for (Job* job : {&limited, &impatient}) {
    EXPECT_EQ(job->status(), 128 + SIGINT);
    for (const double pid : job->numbers_after("pid "))
      EXPECT_TRUE(soon([&] { return !is_running(static_cast<pid_t>(pid)); }));
  }
}

TEST(Saving, IsNotAskedForByASignalThatWasIgnored) {
  Job job(
      preceded({"setsid", "env", "--ignore-signal=HUP,INT,TERM"}, scenario(2, {"train", "stop"})));
  job.await("all ranks are up");
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) kill(-job.pid(), signal);
  job.await("halay: rank 1 (");  // The answer to the last.
  job.folder().write("stop", "");
  EXPECT_TRUE(succeeds(job, {"rank 1 sum 3"}));
}

TEST(Saving, FollowsAFailureWithAnErrorThatNamesIt) {
  for (const char* backend : {"HALAY_CPU_OPERATIONS=shm", "HALAY_CPU_OPERATIONS=mpi"}) {
    Job exits(scenario(3, {"outlive", "exit"}), {backend, kEndlessGrace});
    Job dies(scenario(3, {"outlive", "kill", "own-mpi"}), {backend, kEndlessGrace});
    EXPECT_EQ(exits.status(), 3);
    EXPECT_EQ(dies.status(), 128 + SIGKILL);
    for (Job* job : {&exits, &dies}) {
      EXPECT_EQ(job->count(" caught halay: "), 2) << job->output();
      EXPECT_EQ(job->count("has saved"), 2) << job->output();
      EXPECT_TRUE(mentions(job->last_line(), {"rank 1 (", "failed first"}));
    }
    EXPECT_TRUE(mentions(exits.output(), {"cannot go on: rank 1 (", ") exited with code 3."}));
  }
}

TEST(Saving, FollowsAFailureInAProgramWithoutHalay) {
  const char* script =
      "case $HALAYRUN_RANK in"
      " 0) trap 'sleep 1; echo the handler has saved; exit' TERM; touch up; sleep 100 & wait;;"
      " 1) until [ -e up ]; do sleep 0.05; done; exit 3;;"
      " 2) exec sleep 100;; esac";
  Job job(on_ranks(3, {"sh", "-c", script}), {kEndlessGrace});
  EXPECT_EQ(job.status(), 3);
  EXPECT_EQ(job.count("has saved"), 1) << job.output();
}

TEST(Saving, IsNotCutShortByAnotherSurvivorOfALostHost) {
  const Words settings{"HALAY_LOST_HOST_TIME_SECONDS=2", kEndlessGrace};
  Job plain(scenario(3, {"outlive", "lose-host"}), settings);
  Job own_mpi(scenario(3, {"outlive", "lose-host", "own-mpi"}), settings);
  for (Job* job : {&plain, &own_mpi}) {
    EXPECT_EQ(job->status(), 1);
    EXPECT_TRUE(mentions(job->output(), {"rank 0 has saved", "rank 2 has saved"}));
  }
}

TEST(Suspension, StopsTheRanksUntilHalayrunGoesOn) {
  Job job(preceded(
      {"env", "--default-signal"},
      on_ranks(1, {"sh", "-c", "echo pid $$; exec \"$0\" train stop", scenario_program()})));
  const pid_t rank = job.await_number("pid ");
  job.await("all ranks are up");
  kill(job.pid(), SIGTSTP);
  EXPECT_TRUE(
      soon([&] { return status_of(rank).is_stopped() && status_of(job.pid()).is_stopped(); }));
  job.folder().write("stop", "");
  kill(job.pid(), SIGCONT);
  EXPECT_TRUE(succeeds(job, {"sum 1"}));
}

TEST(Supervisor, TakesItsRanksProcessesAlongWhenItIsKilled) {
  Job job(on_ranks(1, {"sh", "-c", "sleep 100 & echo pid $! of $PPID; wait"}));
  const pid_t grandchild = job.await_number("pid ");
  kill(job.await_number(" of "), SIGKILL);
  EXPECT_EQ(job.status(), 128 + SIGKILL);
  EXPECT_TRUE(mentions(job.last_line(), {"rank 0 (", "its supervisor was killed"}));
  EXPECT_TRUE(soon([&] { return !is_running(grandchild); }));
}

}  // namespace
}  // namespace halay::test
