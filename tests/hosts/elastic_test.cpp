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

  // The packets between hosts 2 and 3 vanish, as they do at a broken switch.
  static void drop_packets(bool drops) {
    for (const int port : {2, 3}) {
      shell(concat("ip -n testswitch link set port", port, " type bridge_slave isolated ",
                   drops ? "on" : "off"));
    }
  }

  // They get an error at once, as from a router that has lost its route.
  static void refuse_packets() {
    shell(
        "ip -n testhost2 route add unreachable 10.77.0.3;"
        "ip -n testhost3 route add unreachable 10.77.0.2");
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

TEST_P(ElasticHosts, ThatLoseEachOtherGoOnAsTheLargerSide) {
  Job job(train({"-np", "4", "--min-np", "2", "-H", "testhost2:1,testhost3:2,testhost1:1",
                 "--silence-timeout", "1", "--blacklist-cooldown-range", "0.5", "1"}));
  for (int rank = 0; rank < 4; ++rank) job.await(concat("resume 1 ", rank));
  drop_packets(true);
  job.await("rank 0 (testhost2) was cut off from testhost3 for 1 s. Round 2 goes on with 3 ranks");
  drop_packets(false);
  job.await("rank 3 (testhost2) joined. Round 3 goes on with 4 ranks");
  expect_good_end(job);
}

TEST_P(ElasticHosts, BehindAFullQueueAreKept) {
  Job job(train(
      {"-np", "2", "--min-np", "1", "-H", "testhost2:1,testhost3:1", "--silence-timeout", "3"}));
  job.await("resume 1 1");
  // For 4 s, each packet for host 3 waits 0.7 s.
  shell(R"sh(
    tc -n testswitch qdisc add dev port3 root tbf rate 400kbit burst 2kb latency 5s
    ip netns exec testhost2 timeout 4 bash -c 'while sleep 0.05; do
      queued=$(tc -s -j -n testswitch qdisc show dev port3 | grep -Po "backlog\":\K\d+")
      for ((; queued < 35000; queued += 1000)); do printf %1000s >/dev/udp/10.77.0.3/9; done
    done' || test $? = 124
    tc -n testswitch qdisc del dev port3 root)sh");
  expect_good_end(job);
  EXPECT_EQ(job.count("resume "), 2);
}

TEST_P(ElasticHosts, ThatHaveNoRouteToEachOtherDoNotFailRoundAfterRound) {
  refuse_packets();
  Job job(train(
      {"-np", "3", "--min-np", "2", "-H", "testhost2:1,testhost3:2", "--silence-timeout", "1"}));
  job.await("(testhost2) was cut off from testhost3 for 1 s.");
  job.await(" 1 2 1 0 ");  // Rank 1 of 2 has resumed in slot 1.
  expect_good_end(job);
}

TEST_P(ElasticHosts, ThatNeverReachTheOthersDoNotHaltThem) {
  drop_packets(true);
  list("testhost1:1\ntesthost2:1\n");
  Job job(train({"-np", "2", "--host-discovery-script", script(), "--silence-timeout", "1"}));
  job.await("resume 1 1");
  list("testhost1:1\ntesthost2:1\ntesthost3:3\n");
  job.await("(testhost3, slot 2) was cut off from testhost2 for 1 s. Its slot pauses for 5 s.");
  expect_good_end(job);
  EXPECT_EQ(job.count("resume "), 2);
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
