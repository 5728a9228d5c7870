// From the reports of a job to its last line.

#include <csignal>

#include "launcher/job/grace_period.h"
#include "launcher/job/monitor.h"
#include "launcher/spawn/mpirun/messages.h"
#include "support/text.h"
#include "tests/support/errors.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using test::mentions;

class Monitored : public testing::Test {
 protected:
  static StringList three_ranks() { return {"a", "b", "b"}; }

  void report(std::initializer_list<int> ranks, const StringList& words, Duration now = 0s) {
    for (const int rank : ranks) monitor.take(rank, words, now);
  }

  void ends(int rank, int status, bool was_told = false) {
    report({rank}, {"ended", std::to_string(status), was_told ? "1" : "0"});
  }

  void mpirun_says(const std::string& text) {
    for (const SpawnerMessage& message : MpirunMessageParser().take(text)) monitor.take(message);
  }

  // What the user is told at that time, while all hosts answer.
  std::string warning_at(Duration now) {
    report({0, 1, 2}, {}, now);
    monitor.tick(now);
    return monitor.take_messages();
  }

  static std::string block(std::string_view text) {
    const std::string rule(60, '-');
    return concat(rule, '\n', text, '\n', rule, '\n');
  }

  // The exit code and the last line.
  std::string verdict() const {
    const Failure failure = monitor.verdict().value();
    return concat(failure.code, ' ', failure.what());
  }

  Monitor monitor{three_ranks(), {10s, {30s}, 60s, 100s}, false};
};

TEST_F(Monitored, JobNamesTheFirstRankThatFailedByItself) {
  report({0, 1, 2}, {"started", "machine"});
  ends(0, SIGTERM, /*was_told=*/true);
  ends(2, SIGABRT);
  ends(1, 3 << 8);
  EXPECT_EQ(verdict(), "134 rank 2 (b) failed first: it was ended by signal 6 (Aborted).");
}

TEST_F(Monitored, JobWithoutMpiTellsALostSupervisorFromALostHost) {
  monitor = Monitor(three_ranks(), {}, false, false, /*has_mpi=*/false);
  report({0, 1}, {"started"});
  Monitor unstarted = monitor;
  unstarted.take(SpawnerMessage{.text = "", .exited = {{2, 126}}});
  EXPECT_EQ(unstarted.verdict().value().code, 126);
  report({2}, {"started"});
  report({2}, {"gone"});
  const std::string host =
      "1 a host is down, or its processes were killed: halayrun has lost rank 2 (b).";
  EXPECT_EQ(verdict(), host);
  monitor.take(SpawnerMessage{.text = "", .exited = {{2, 137}}});
  EXPECT_EQ(verdict(), "137 rank 2 (b) failed first: its supervisor was killed.");
  monitor.take(SpawnerMessage{.text = "", .without_daemon = {1, 2}});
  EXPECT_EQ(verdict(), host);
}

TEST_F(Monitored, JobSucceedsOnlyIfEveryRankHasSentAll) {
  report({0, 1, 2}, {"started"});
  for (const int rank : {0, 1, 2}) ends(rank, 0);
  report({0, 1}, {"done"});
  Monitor whole = monitor;
  whole.take(2, {"done"}, 0s);
  whole.take(2, {"gone"}, 0s);
  whole.take_spawners_end(0);
  EXPECT_FALSE(whole.verdict());
  report({2}, {"gone"});
  monitor.take_spawners_end(0);
  EXPECT_EQ(verdict(), "137 rank 2 (b) failed first: its supervisor was killed.");
}

TEST_F(Monitored, BrokenRankIsNamedOnlyIfNothingElseHasFailed) {
  report({0, 1, 2}, {"started"});
  report({0}, {"broken"});
  EXPECT_FALSE(monitor.trouble());  // It may be saving its work.
  ends(0, 1 << 8);
  ends(1, SIGPIPE);
  EXPECT_EQ(monitor.trouble(), "rank 0 (a) exited with code 1.");
  EXPECT_EQ(verdict(), "1 rank 0 (a) failed first: it exited with code 1.");
  ends(2, 3 << 8);
  EXPECT_EQ(verdict(), "3 rank 2 (b) failed first: it exited with code 3.");
}

TEST_F(Monitored, RankThatOpenMpi4EndsIsNamedOnlyIfNothingElseHasFailed) {
  report({0, 1, 2}, {"started"});
  ends(0, 255 << 8);
  EXPECT_EQ(verdict(), "255 rank 0 (a) failed first: it exited with code 255.");
  ends(2, SIGKILL);
  EXPECT_TRUE(mentions(verdict(), {"137 rank 2 (b) failed first"}));
}

TEST_F(Monitored, CrashCountsThoughItsCoreDumpTookLong) {
  report({0}, {"broken"});
  ends(0, 1 << 8);
  ends(1, SIGSEGV, /*was_told=*/true);
  EXPECT_TRUE(mentions(verdict(), {"139 rank 1 (b) failed first"}));
}

TEST_F(Monitored, MpiAbortKeepsItsCodeInBothWordings) {
  for (const char* code : {"Errorcode: 5\n", "with errorcode 5.\n"}) {
    monitor = Monitor(three_ranks(), {}, false);
    mpirun_says(
        block(concat("MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\n", code)));
    EXPECT_EQ(verdict(), "5 rank 1 (b) failed first: it called MPI_Abort.");
  }
}

TEST_F(Monitored, MpiAbortIsNamedThoughTheRanksEndIsHeardFirst) {
  ends(1, 5 << 8);
  mpirun_says(
      block("MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\nErrorcode: 5"));
  EXPECT_EQ(verdict(), "5 rank 1 (b) failed first: it called MPI_Abort.");
}

TEST_F(Monitored, MpiAbortOfASplitCommunicatorNamesOnlyARankOfTheWorld) {
  const std::string first =
      "MPI_ABORT was invoked on rank 0 in communicator MPI COMM 3 SPLIT FROM 0\n";
  mpirun_says(block(first + "with errorcode 7."));
  monitor.take_spawners_end(7 << 8);
  EXPECT_EQ(verdict(), "7 mpirun has ended the job with code 7.");
  mpirun_says(block(first + "  Proc: [[40312,1],2]\n  Errorcode: 7"));
  EXPECT_EQ(verdict(), "7 rank 2 (b) failed first: it called MPI_Abort.");
}

TEST_F(Monitored, LostHostIsNamedHoweverMpirunLearnsOfIt) {
  for (const char* text :
       {"HNP daemon   : [0] on node a\nRemote daemon: [1] on node ipv6--2001-db8--2",
        "Local host:  a\nRemote host:   Node\nDaemon exit status: 255"}) {
    monitor = Monitor({"a", "2001:db8::2", "c"}, {}, false);
    report({0, 2}, {"started", "node2"});
    report({1}, {"started", "node.example"});
    ends(0, 1 << 8);
    mpirun_says(concat("an earlier text\n", '\0', block(text)));
    EXPECT_EQ(monitor.take_messages(), "an earlier text\n" + block(text));
    EXPECT_EQ(
        verdict(),
        "1 a host is down, or its processes were killed: mpirun has lost rank 1 (2001:db8::2).");
  }
}

TEST_F(Monitored, DaemonThatCannotStartIsExplainedEvenWithoutItsHost) {
  mpirun_says(block("ORTE was unable to reliably start one or more daemons."));
  EXPECT_TRUE(mentions(verdict(), {"1 mpirun cannot start its daemon on one of the hosts."}));
}

TEST_F(Monitored, KilledSupervisorYieldsToARanksOwnFailureAndToMpirun) {
  report({0, 1, 2}, {"started"});
  report({2}, {"dismissed"});
  report({2, 1}, {"gone"});
  EXPECT_EQ(verdict(), "137 rank 1 (b) failed first: its supervisor was killed.");
  ends(0, 3 << 8);
  EXPECT_EQ(verdict(), "3 rank 0 (a) failed first: it exited with code 3.");
}

TEST_F(Monitored, SupervisorThatCannotBeRunIsNoSignal) {
  const std::string start = " rank 1 (b) cannot start: mpirun cannot run halayrun there. ",
                    install = start + "Each host needs Halay at the same path.";
  for (const auto& [text, expected] : std::map<std::string, std::string>{
           {"first reported for process\nrank 1; it may", "127" + install},
           {"first reported for process rank\n1; it may", "127" + install},
           {"could not access\nwhile attempting to start process rank 1.", "126" + install},
           {"could not\naccess an executable:\n\nwhile attempting to start process rank 1.",
            "126" + install},
           {"system limit\nwhen attempting to start process rank 1.",
            "1" + start + "Its reason is above."}}) {
    monitor = Monitor(three_ranks(), {}, false);
    mpirun_says(block(text));
    EXPECT_EQ(verdict(), expected);
  }
}

TEST_F(Monitored, InitDoesNotWaitForARankThatHasLeft) {
  report({0, 1, 2}, {"started"});
  ends(2, 0);
  warning_at(20s);
  EXPECT_FALSE(monitor.trouble());
  report({0}, {"init"}, 20s);
  warning_at(21s);
  EXPECT_EQ(verdict(), "1 rank 2 (b) exited without calling init(), which other ranks did.");
}

TEST_F(Monitored, StartMayTakeItsTimeWhileItMakesProgress) {
  report({0}, {"started"}, 9s);
  monitor.tick(9s);
  monitor.tick(18s);
  EXPECT_FALSE(monitor.trouble());
  monitor.tick(19s);
  EXPECT_TRUE(mentions(verdict(), {"after 10 s, mpirun has not started ranks 1-2 (b)."}));
}

TEST_F(Monitored, HostIsLostOnlyIfAllItsRanksAreSilentForLongerThanTheLimit) {
  report({0, 1, 2}, {"started"});
  report({0}, {"done"}, 1s);
  report({2}, {}, 20s);
  monitor.tick(52s);
  EXPECT_FALSE(monitor.trouble());
  monitor.tick(53s);
  EXPECT_TRUE(mentions(verdict(), {"for 30 s from ranks 1-2 (b)."}));
}

TEST_F(Monitored, KnocksExcuseASilentConnectionButNotForEver) {
  report({0, 1, 2}, {"started"});
  Duration now = 29s;
  for (; !monitor.trouble() && now < 1000s; now += 1s) {
    report({0}, {"alive"}, now);
    report({1}, {"knock"}, now);
    monitor.tick(now);
  }
  EXPECT_EQ(now, 94s);
}

TEST_F(Monitored, InitSaysWhomItWaitsForAlsoTheSecondTime) {
  report({0, 1, 2}, {"started"});
  report({0, 1, 2}, {"init"}, 5s);
  EXPECT_EQ(warning_at(64s), "");
  EXPECT_TRUE(mentions(warning_at(65s), {"60 s on rank 0 (a), ranks 1-2 (b)", "firewalls"}));
  report({0, 1, 2}, {"ready"}, 66s);
  report({0, 2}, {"init"}, 70s);
  EXPECT_TRUE(mentions(warning_at(130s), {"It has not been called on rank 1 (b)."}));
  report({1}, {"alive", "1"}, 140s);
  EXPECT_EQ(warning_at(170s), "");
  EXPECT_TRUE(mentions(verdict(), {"A signal has stopped rank 1 (b). Giving up."}));
}

TEST_F(Monitored, FinalizeWaitsForAWorkingRankButNotForOneThatHangsInIt) {
  report({0, 1, 2}, {"ready"});
  report({0, 1}, {"finalize"});
  EXPECT_TRUE(mentions(warning_at(60s), {"60 s for rank 2 (b), where the program is still"}));
  EXPECT_EQ(warning_at(5000s), "");
  report({2}, {"finalize"}, 5000s);
  warning_at(5099s);
  EXPECT_FALSE(monitor.trouble());
  warning_at(5100s);
  EXPECT_TRUE(mentions(verdict(), {"though all ranks have called it. Giving up."}));
}

TEST_F(Monitored, GracePeriodIsCutShortOnlyByASecondCtrlC) {
  using Orders = std::vector<StringList>;
  report({0, 1, 2}, {"started"});
  GracePeriod grace(30s);
  grace.take_signal(SIGINT, 1s);
  grace.take_signal(SIGINT, 1001ms);  // The same one, passed on by a wrapper.
  grace.take_signal(SIGTERM, 2s);
  grace.take_failure("why", 3s);
  grace.tick(monitor.ranks(), 30s);
  EXPECT_EQ(grace.take_orders(), (Orders{{"stop", "2"}, {"failure", "why"}}));
  GracePeriod impatient = grace;
  impatient.take_signal(SIGINT, 30s);
  EXPECT_EQ(impatient.take_orders(), Orders{{"kill"}});
  grace.tick(monitor.ranks(), 31s);
  EXPECT_EQ(grace.take_orders(), Orders{{"kill"}});
}

}  // namespace
}  // namespace halay::launcher
