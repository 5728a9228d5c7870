// halayrun's side of an elastic job, on this host.

#include <algorithm>
#include <csignal>
#include <utility>

#include "launcher/supervise/supervisor_config.h"
#include "runtime/core/processes.h"
#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

// Trains until its folder has a file "end".
class ElasticJob : public Job {
 public:
  explicit ElasticJob(const Words& flags, const Words& arguments = {})
      : Job(command_of(flags, arguments)) {}

  pid_t pid_of(int worker) { return await_number(concat("start ", worker, ' ')); }

  testing::AssertionResult ends_well() {
    folder().write("end", "");
    const testing::AssertionResult result = succeeds(*this);
    return result ? has_trained_exactly(folder().path()) : result;
  }

 private:
  static Words command_of(const Words& flags, const Words& arguments) {
    Words words = halayrun_with(flags);
    words.insert(words.end(),
                 {HALAY_ELASTIC_WORKER, "--folder", ".", "--until", "end", "--step-ms", "2"});
    words.insert(words.end(), arguments.begin(), arguments.end());
    return words;
  }
};

bool all_end(const std::vector<pid_t>& pids) {
  return !pids.empty() && soon([&] { return std::ranges::none_of(pids, is_running); });
}

TEST(ElasticLaunch, FillsTheSlotOfAKilledRankZero) {
  ElasticJob job({"-np", "3", "--min-np", "2", "--output-filename", "out"},
                 {"--fault", "0:step:5:kill"});
  job.await("rank 2 (localhost) joined. Round 3 goes on with 3 ranks; ");
  ASSERT_TRUE(job.ends_well());
  EXPECT_TRUE(mentions(job.output(), {"halayrun: rank 0 (localhost) was ended by signal 9",
                                      ". Round 2 goes on with 2 ranks; ", "[0] resume 2 0 2 1 ",
                                      "[2] resume 3 2 3 0 "}));
  EXPECT_EQ(job.count("halayrun: "), 2) << job.output();
  EXPECT_TRUE(mentions(read_file(job.folder() / "out/rank.0/stdout"), {"resume 1 0", "done 3 0"}));
}

TEST(ElasticLaunch, KeepsNoDescriptorOfAWorkerThatHasEnded) {
  ElasticJob job({"-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0.01", "0.01"});
  const auto descriptors = [&] { return open_files_of(job.pid()).size(); };
  job.await("resume 1 1");
  const std::size_t at_first = descriptors();
  for (int worker = 1; worker <= 8; ++worker) {
    kill(job.pid_of(worker), SIGKILL);
    job.await(concat("Round ", worker + 1, " goes on"));
  }
  EXPECT_TRUE(soon([&] { return descriptors() == at_first; }));
  EXPECT_TRUE(job.ends_well());
}

TEST(ElasticLaunch, EvictsAStoppedRankAndAStoppedSupervisor) {
  ElasticJob job({"-np", "3", "--min-np", "1", "--silence-timeout", "1"});
  job.await("resume 1 0");
  const std::vector victims{job.pid_of(1), job.pid_of(2), status_of(job.pid_of(2)).parent};
  kill(victims[0], SIGSTOP);
  kill(victims[2], SIGSTOP);
  job.await("(localhost) was stopped for 1 s");
  job.await("(localhost) was silent for 1 s");
  EXPECT_TRUE(all_end(victims));
  job.await("goes on with 3 ranks");
  EXPECT_TRUE(job.ends_well());
}

TEST(ElasticLaunch, EvictsARankThatNeverLeavesAFailedRound) {
  ElasticJob job({"-np", "3", "--min-np", "1", "--elastic-timeout", "1"},
                 {"--fault", "1:step:5:kill", "--fault", "2:recovery:0:hang"});
  job.await("rank 2 (localhost) did not leave the last round within 1 s");
  EXPECT_TRUE(job.ends_well());
}

TEST(ElasticLaunch, LetsARankLeaveOnSigtermToItOrItsSupervisor) {
  ElasticJob job({"-np", "3", "--min-np", "1"}, {"--commit-every", "7"});
  job.await("resume 1 0");
  kill(job.pid_of(0), SIGTERM);
  job.await("rank 0 (localhost) left on SIGTERM. Round 2 goes on with 2 ranks");
  kill(status_of(job.pid_of(2)).parent, SIGTERM);
  job.await("rank 1 (localhost) left on SIGTERM. Round 3 goes on with 1 rank");
  ASSERT_TRUE(job.ends_well());
  EXPECT_EQ(job.count("dismissed"), 2);
  EXPECT_EQ(job.count("failure "), 0);
}

TEST(ElasticLaunch, EndsWithAnErrorThatAllRanksHit) {
  ElasticJob job({"-np", "3", "--min-np", "1"}, {"--fault", "all:step:4:exit"});
  EXPECT_EQ(job.status(), 3);
  EXPECT_TRUE(mentions(job.last_line(), {"The first", "exited with code 3."}));

  Job at_start(halayrun_with({"-np", "3", "--min-np", "1", "sh", "-c", "exit 4"}));
  EXPECT_EQ(at_start.status(), 4);
  EXPECT_TRUE(mentions(at_start.last_line(), {"all ranks have failed at the start"}));
}

TEST(ElasticLaunch, DoesNotRetryAPoisonedSampleForEver) {
  // Whoever is rank 1 fails in the step after the last commit.
  Words faults;
  for (const int worker : {1, 2, 3, 4, 5})
    faults.insert(faults.end(), {"--fault", concat(worker, ":step:4:exit")});
  ElasticJob job({"-np", "2", "--min-np", "2"}, faults);
  EXPECT_EQ(job.status(), 3);
  EXPECT_EQ(job.last_line(),
            "halayrun: giving up after 3 failures with no commit between them. The first: rank 1 "
            "(localhost) exited with code 3.\n");
}

TEST(ElasticLaunch, GivesUpAtItsLimits) {
  ElasticJob resets({"-np", "2", "--min-np", "1", "--reset-limit", "1"},
                    {"--fault", "1:step:3:kill"});
  ElasticJob waits({"-np", "2", "--min-np", "2", "--elastic-timeout", "0.5"},
                   {"--fault", "1:step:3:term"});
  EXPECT_EQ(resets.status(), 1);
  EXPECT_TRUE(mentions(resets.last_line(), {"more than 1 reset (--reset-limit)"}));
  EXPECT_EQ(waits.status(), 1);
  EXPECT_TRUE(mentions(waits.output(), {"Waiting up to 0.5 s for 1 more rank, since --min-np is 2. "
                                        "localhost has got SIGTERM"}));
  EXPECT_TRUE(mentions(waits.last_line(), {"giving up after waiting 0.5 s"}));
}

TEST(ElasticLaunch, EndsOnASignalAsAFixedJobDoes) {
  for (const int signal : {SIGTERM, SIGINT}) {
    // No commit will come, and the grace period is longer than the test may take.
    ElasticJob job({"-np", "3", "--min-np", "2", "--grace-period", "100"},
                   {"--commit-every", "1000000"});
    for (const int rank : {0, 1, 2}) job.await(concat("resume 1 ", rank));
    const std::vector<pid_t> all = descendants_of(job.pid());
    kill(job.pid(), signal);
    EXPECT_EQ(job.status(), 128 + signal);
    EXPECT_EQ(job.count("resume 2"), 0);
    EXPECT_TRUE(all_end(all));
  }
}

TEST(ElasticLaunch, EndsARankWithoutAHandlerBySigterm) {
  // With its trap, the shell lives to tell how its child has ended.
  Job job(halayrun_with({"-np", "1", "--min-np", "1", "sh", "-c",
                         R"(trap : TERM; "$0" --until end --folder .; echo "status $?")",
                         HALAY_ELASTIC_WORKER}));
  job.await("resume 1 0");
  kill(job.pid(), SIGTERM);
  EXPECT_EQ(job.status(), 128 + SIGTERM);
  EXPECT_TRUE(mentions(job.output(), {"status 143"}));
}

TEST(ElasticLaunch, LetsRanksWithAHandlerSaveTogether) {
  for (const int signal : {SIGTERM, SIGINT}) {
    Job job(halayrun_with(
                {"-np", "3", "--min-np", "2", HALAY_SCENARIO, "preempt", std::to_string(signal)}),
            {"UCX_MEM_EVENTS=no"});
    job.await("all ranks are up");
    kill(job.pid(), signal);
    EXPECT_EQ(job.status(), 128 + signal);
    EXPECT_EQ(job.count("sum 6"), 3) << job.output();
  }
}

TEST(ElasticLaunch, GivesTheRanksAnErrorAndLeavesNothingWhenItIsKilled) {
  Job job(halayrun_with({"-np", "3", "--min-np", "2", "--grace-period", "100", "sh", "-c",
                         R"(exec "$0" --until end --folder . 2>errors-$HALAYRUN_WORKER)",
                         HALAY_ELASTIC_WORKER}));
  for (const int rank : {0, 1, 2}) job.await(concat("resume 1 ", rank));
  const std::vector<pid_t> all = descendants_of(job.pid());
  kill(job.pid(), SIGKILL);
  EXPECT_TRUE(all_end(all));
  for (const int worker : {0, 1, 2}) {
    EXPECT_TRUE(
        mentions(read_file(job.folder() / concat("errors-", worker)), {"halayrun has been lost"}));
  }
}

TEST(ElasticLaunch, ReplacesAWorkerWhoseScriptOutlivesItAndOneThatFailsAsItStarts) {
  Job job(halayrun_with({"-np", "2", "--min-np", "1", "sh", "-c", R"("$0" "$@" || sleep 100)",
                         HALAY_ELASTIC_WORKER, "--until", "end", "--folder", ".", "--step-ms", "2",
                         "--fault", "1:step:3:kill", "--fault", "2:start:0:kill"}));
  job.await("rank 1 (localhost) joined. Round 3");
  job.folder().write("end", "");
  EXPECT_TRUE(succeeds(job, {"rank 1 (localhost) lost the process that called init()",
                             "a new worker (localhost, slot 1) lost", "pauses for 0.5 s."}));
}

TEST(ElasticLaunch, AdmitsNoWorkerWithoutTheSecret) {
  ElasticJob job({"-np", "2", "--min-np", "2"});
  job.await("resume 1 0");
  const pid_t supervisor = status_of(job.pid_of(0)).parent;
  using launcher::SupervisorConfig;
  auto config = SupervisorConfig::read(process_variable(supervisor, SupervisorConfig::kVariable));
  // With its daemon stopped, the job expects worker 2 and does not get it.
  const pid_t daemon = status_of(supervisor).parent;
  kill(daemon, SIGSTOP);
  kill(job.pid_of(1), SIGKILL);
  const auto start_worker = [&] {
    return Job({HALAY_BIN "/halayrun", "--rank", "echo", "it was let in"},
               {concat(SupervisorConfig::kVariable, '=', config.write()), "HALAYRUN_WORKER=2"})
        .status();
  };
  const std::string secret = std::exchange(config.ticket.secret, config.ticket.job);
  const auto is_let_in = [&] { return start_worker() == 0; };
  EXPECT_FALSE(soon(is_let_in, std::chrono::seconds(1)));
  config.ticket.secret = secret;
  EXPECT_TRUE(soon(is_let_in));
  kill(daemon, SIGCONT);
  job.await("Round 2 goes on");
  EXPECT_TRUE(job.ends_well());
  EXPECT_EQ(job.count("it was let in"), 1);
}

TEST(ElasticLaunch, DescribesItself) {
  Job dry(halayrun_with({"-np", "3", "--min-np", "2", "-H", "a:2,b:2", "--dry-run", "train"}));
  EXPECT_TRUE(succeeds(dry, {"2 to 3 ranks", "b: 2 slots", "--daemon b"}));
  ElasticJob job({"-np", "2", "--min-np", "1", "--max-np", "3", "--verbose"});
  ASSERT_TRUE(job.ends_well());
  EXPECT_TRUE(
      mentions(job.output(), {"round 1 has ranks 0-2 (localhost).", "2 (localhost): CPUs"}));
}

}  // namespace
}  // namespace halay::test
