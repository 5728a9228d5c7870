// Kills or stops a rank at random moments. HALAY_FAULTS and HALAY_FAULT_SEED choose how many times,
// and which.

#include <algorithm>
#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "runtime/core/launch_environment.h"
#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

// MPI's own are among them.
std::set<std::string> shared_files_of(const std::vector<pid_t>& pids) {
  std::set<std::string> files;
  for (const pid_t pid : pids) {
    std::istringstream maps(read_file(concat("/proc/", pid, "/maps")));
    for (std::string word; maps >> word;) {
      if (word.starts_with("/dev/shm/")) files.insert(word);
    }
    for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
      if (file.path().string().starts_with(concat("/dev/shm/halay-", pid, '-')))
        files.insert(file.path());
    }
  }
  return files;
}

void inject_fault(std::mt19937& random, bool stops) {
  const auto ranks = static_cast<int>(3 + random() % 2),
             victim = static_cast<int>(random() % ranks);
  const std::chrono::microseconds moment(random() % 400'000);
  Words settings = stall_limits(stops ? "2" : "60");
  const std::string backend = std::array{"shm", "mpi", "hosts"}.at(random() % 3);
  if (backend == "mpi") settings.emplace_back("HALAY_CPU_OPERATIONS=mpi");
  SCOPED_TRACE(concat(stops ? "stopping" : "killing", " rank ", victim, " of ", ranks, " after ",
                      moment.count(), " us with ", backend));

  Job job(scenario(ranks, {"churn", backend}), settings, 30s);
  job.await("all ranks are up");
  std::vector<pid_t> pids;
  pids.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank)
    pids.push_back(job.await_number(concat("rank ", rank, " has pid ")));
  std::this_thread::sleep_for(moment);
  std::set<std::string> files = shared_files_of(pids);
  const std::size_t earlier = read_file(job.folder() / "output").size();
  const auto start = std::chrono::steady_clock::now();
  ASSERT_EQ(kill(pids[victim], stops ? SIGSTOP : SIGKILL), 0) << job.output();

  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(mentions(job.output().substr(earlier), {concat("rank ", victim, stops ? " (" : " "),
                                                      stops ? "not respond" : "signal 9"}));
  // A killed rank ends the job within 10 s. A stopped one takes the stall's time and a census more.
  const auto deadline = start + (stops ? 15s : 10s);
  while (std::ranges::any_of(pids, is_running) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_LT(std::chrono::steady_clock::now(), deadline);
  files.merge(shared_files_of(pids));
  for (const std::string& file : files) EXPECT_FALSE(std::filesystem::exists(file)) << file;
}

TEST(Faults, AtRandomMomentsEndTheJobNameTheRankAndLeaveNothing) {
  std::mt19937 random(number_in("HALAY_FAULT_SEED").value_or(1));
  for (int fault = 0; fault < number_in("HALAY_FAULTS").value_or(4) && !HasFailure(); ++fault) {
    inject_fault(random, /*stops=*/fault % 2 == 1);
  }
}

}  // namespace
}  // namespace halay::test
