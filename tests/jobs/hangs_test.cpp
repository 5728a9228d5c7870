#include <csignal>
#include <thread>

#include "tests/jobs/job.h"

namespace halay::test {
namespace {

// Returns the ranks' processes, once all have had time to notice that they wait.
std::vector<pid_t> await_hang(Job& job) {
  std::vector<pid_t> pids;
  for (const char* label : {"rank 0 hangs as ", "rank 1 hangs as ", "rank 2 hangs as "}) {
    job.await(label);
    const std::string output = read_file(job.folder() / "output");
    pids.push_back(std::stoi(output.substr(output.find(label) + std::string_view(label).size())));
  }
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  return pids;
}

std::string end(Job& job) {
  kill(job.pid(), SIGTERM);
  return job.output();
}

TEST(Threads, SayOnASignalWhatIsPendingWhoIsMissingAndWhatCameLast) {
  Job job(scenario(3, {"hang", "busy"}), {"HALAY_LOG_LEVEL=error", "HALAY_STALL_CHECK_DISABLE=1"});
  await_hang(job);
  kill(job.pid(), SIGUSR1);
  for (const char* rank : {"halay: rank 0 (", "halay: rank 1 (", "halay: rank 2 ("})
    job.await(rank);
  end(job);
  EXPECT_EQ(job.count("has 1 op pending, and is blocked in Halay"), 2) << job.output();
  EXPECT_EQ(job.count("has no ops pending, and is in the application's own code"), 1);
  EXPECT_EQ(job.count("allreduce \"loss\" has waited"), 2);
  EXPECT_EQ(job.count("which last submitted \"step.19\"; ranks 0-1 have it"), 2);
  EXPECT_EQ(job.count(" s ago:\n         allreduce \"step.19\"\n         allreduce \"step.18\""),
            3);
  EXPECT_EQ(job.count("\"step.12\""), 3);
  EXPECT_EQ(job.count("\"step.11\""), 0);
}

TEST(Signal, IsAnsweredWithoutRankZero) {
  Job job(scenario(3, {"hang", "busy"}));
  const std::vector<pid_t> pids = await_hang(job);
  kill(pids[0], SIGSTOP);
  kill(pids[1], SIGUSR2);
  job.await("Who is missing is unknown");
  kill(pids[0], SIGCONT);
  EXPECT_TRUE(
      mentions(end(job), {"allreduce \"loss\" has waited", "does not respond", "\"step.19\""}));
}

TEST(Signal, StaysWithAnApplicationThatHandlesIt) {
  Job job(scenario(3, {"hang", "own-handler"}));
  const std::vector<pid_t> pids = await_hang(job);
  kill(pids[1], SIGUSR1);
  job.await("own handler");
  kill(pids[2], SIGUSR2);
  job.await("halay: rank 2 (");
  end(job);
  EXPECT_EQ(job.count(" pending, and "), 1) << job.output();
}

TEST(Deadlock, IsReportedLongBeforeTheStallTime) {
  Job job(scenario(3, {"hang", "deadlock"}), {"HALAY_STALL_CHECK_TIME_SECONDS=600"});
  job.await("every rank is blocked, on different tensors");
  EXPECT_TRUE(mentions(end(job), {"allreduce \"loss\" has waited", "ranks 0-1 have it",
                                  "allreduce \"other\" has waited", "rank 2 has it"}));
}

}  // namespace
}  // namespace halay::test
