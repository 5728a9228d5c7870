// Elastic jobs on hosts that are reached through ssh.

#include <csignal>
#include <filesystem>

#include "launcher/base/strings.h"
#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/hosts/testbed.h"
#include "tests/jobs/trace.h"
#include "tests/report/report.h"

namespace halay::test {
namespace {

class ElasticHosts : public Testbed {
 protected:
  // Trains until ends_well().
  Words train(Words flags) const {
    launcher::append(flags, {HALAY_ELASTIC_WORKER, "--folder", folder.path(), "--until",
                             folder / "end", "--step-ms", "2"});
    return halayrun(flags);
  }

  std::string script() const { return "cat " + folder / "listed"; }

  void list(const std::string& hosts) const {
    std::filesystem::rename(folder.write("next", hosts), folder / "listed");
  }

  void signal_host(int host, int signal) const {
    for (const pid_t pid : processes_on(host)) kill(pid, signal);
  }

  void expect_good_end(Job& job) const {
    folder.write("end", "");
    ASSERT_TRUE(succeeds(job));
    EXPECT_TRUE(has_trained_exactly(folder.path()));
    EXPECT_TRUE(nothing_is_left());
  }
};

TEST_P(ElasticHosts, ComeAndGoAsTheScriptSays) {
  list("testhost1:2\n");
  Job job(train({"-np", "2", "--reset-limit", "2", "--host-discovery-script", script()}));
  job.await("resume 1 0");
  shell("ip -n testswitch link set port3 nomaster");  // Its check must hold up nobody.
  list("testhost1:2\ntesthost2:2\ntesthost3:1\n");
  job.await("ranks 2-3 (testhost2) joined. Round 2 goes on with 4 ranks");
  list("testhost2:2\n");
  job.await("ranks 0-1 (testhost1) left, being no longer listed. Round 3 goes on with 2 ranks");
  expect_good_end(job);
  EXPECT_EQ(job.count("failure "), 0);
}

TEST_P(ElasticHosts, AreSurvivedWhenKilledOrPreempted) {
  Job job(train({"-np", "5", "--min-np", "1", "-H", "testhost2:2,testhost3:2,testhost1:1"}));
  for (int rank = 0; rank < 5; ++rank) job.await(concat("resume 1 ", rank));
  signal_host(2, SIGTERM);
  job.await("goes on with 3 ranks");
  EXPECT_TRUE(soon([&] { return processes_on(2).empty(); }));
  EXPECT_FALSE(mentions(read_file(job.folder() / "output"), {"failure "}));
  signal_host(3, SIGKILL);
  job.await("goes on with 1 rank;");
  job.await("(testhost3) joined");
  expect_good_end(job);
  EXPECT_EQ(job.count("(testhost2) joined"), 0);
}

TEST_P(ElasticHosts, ThatAreCutOffEndTheirRanksAndReturnLater) {
  Job job(train({"-np", "3", "--min-np", "2", "-H", "testhost1:1,testhost2:1,testhost3:1",
                 "--silence-timeout", "1", "--blacklist-cooldown-range", "0.5", "1"}));
  job.await("resume 1 2");
  const pid_t cut_off = job.await_number("start 2 ");
  shell("ip -n testswitch link set port3 nomaster");
  job.await("rank 2 (testhost3) was silent for 1 s. Round 2 goes on with 2 ranks");
  EXPECT_TRUE(soon([&] { return !is_running(cut_off); }));
  shell("ip -n testswitch link set port3 master br0");
  job.await("rank 2 (testhost3) joined");
  expect_good_end(job);
}

TEST_P(ElasticHosts, KeepNothingOfAHalayrunThatIsKilled) {
  Job job(train({"-np", "3", "--min-np", "2", "-H", "testhost2:2,testhost3:1"}));
  job.await("resume 1 2");
  signal_host(1, SIGKILL);
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(ElasticHosts, ThatCannotBeReachedAtTheStartAreNamed) {
  shell("ip -n testswitch link set port3 nomaster");
  Job job(train(
      {"-np", "2", "--min-np", "1", "-H", "testhost1:1,testhost3:1", "--start-timeout", "1"}));
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(
      mentions(job.output(), {"rank 1 (testhost3) could not start: cannot reach testhost3"}));
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(ElasticHosts, ShareOneTimelineWithoutAFileSystem) {
  const std::string path = folder.write("own/t.json", "");
  for (const int host : {2, 3}) shell_on(host, "mount -t tmpfs none " + folder / "own");
  list("testhost2:1\ntesthost3:2\n");
  Job job(train(
      {"-np", "3", "--min-np", "1", "--host-discovery-script", script(), "--timeline", path}));
  for (int rank = 0; rank < 3; ++rank) job.await(concat("resume 1 ", rank));
  signal_host(2, SIGKILL);
  job.await("(testhost2) joined");
  expect_good_end(job);
  EXPECT_EQ(shell_on(3, "ls " + folder / "own"), "");
  EXPECT_EQ(Trace(path).processes.size(), 5);
  const nlohmann::json changes = report_on({path}).at("elastic").at("changes");
  EXPECT_EQ(changes.front().at("left"), nlohmann::json::array({0}));
  EXPECT_EQ(changes.back().at("ranks"), 3);
}

INSTANTIATE_TEST_SUITE_P(, ElasticHosts, testing::Values(no_mpi()));

}  // namespace
}  // namespace halay::test
