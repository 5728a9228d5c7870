// From the reports of a job to its last line.

#include <csignal>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/supervise/abort_delay.h"
#include "launcher/supervise/lost_host.h"
#include "launcher/supervise/monitor.h"
#include "support/text.h"
#include "tests/support/errors.h"
#include "tests/support/variables.h"
#include "tests/unit/launcher/refusal.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using test::mentions;

class Monitored : public testing::Test {
 protected:
  static StringList three_ranks() { return {"a", "b", "b"}; }

  void report(std::initializer_list<int> ranks, const StringList& words, Duration now = 0s) {
    for (const int rank : ranks) monitor.take({rank, Stream::Reports, pack(words) + '\n'}, now);
  }

  void mpirun_says(const std::string& text, Duration now = 0s) {
    monitor.take({Chunk::kMpirun, Stream::Err, text}, now);
  }

  static std::string block(std::string_view text) {
    const std::string rule(60, '-');
    return concat(rule, '\n', text, '\n', rule, '\n');
  }

  // The exit code and the last line, after mpirun has ended with `code`.
  std::string verdict(int code) {
    const Failure failure = monitor.finish(code).value();
    return concat(failure.code, ' ', failure.what());
  }

  Monitor monitor{three_ranks(), {10s, 30s, 60s, 100s}, false};
};

TEST_F(Monitored, JobNamesTheFirstRankThatFailedByItself) {
  report({0, 1, 2}, {"started", "machine"});
  report({0}, {"ended", std::to_string(SIGTERM), "1"});
  EXPECT_FALSE(monitor.has_failed());
  report({2}, {"ended", std::to_string(SIGSEGV), "0"});
  report({1}, {"ended", std::to_string(3 << 8), "0"});
  const Failure failure = *monitor.finish(3);
  EXPECT_EQ(failure.code, 128 + SIGSEGV);
  EXPECT_STREQ(failure.what(),
               "rank 2 (b) failed first: it was ended by signal 11 (Segmentation fault).");
}

TEST_F(Monitored, BrokenRankWaitsForTheNewsOfItsPeer) {
  report({0, 1, 2}, {"started"});
  report({0}, {"broken"});
  monitor.tick(20s);
  EXPECT_FALSE(monitor.has_failed());  // It may be saving its work.
  report({0}, {"ended", std::to_string(1 << 8), "0"});
  report({0}, {"done"});
  EXPECT_TRUE(monitor.has_failed());
  EXPECT_FALSE(monitor.has_all_output());
  EXPECT_EQ(verdict(1), "1 rank 0 (a) failed first: it exited with code 1.");
  report({2}, {"ended", std::to_string(3 << 8), "0"});
  EXPECT_EQ(verdict(1), "3 rank 2 (b) failed first: it exited with code 3.");
}

TEST_F(Monitored, RankThatLostItsConnectionIsNotBlamed) {
  report({0, 1, 2}, {"started"});
  report({0, 1}, {"aborting"});
  mpirun_says(block("A peer has unexpectedly disconnected.\n  Local host: a\n  Peer host:  b"));
  EXPECT_EQ(
      verdict(128 + SIGKILL),
      "137 a rank and its supervisor were ended by signal 9. No end was reported by rank 2 (b).");
  monitor.tick(kAbortDelay);
  EXPECT_TRUE(monitor.has_failed());
  const std::string expected =
      "1 a rank has died, or the network has failed: a connection between a and b has broken, "
      "and rank 0 (a) has aborted. No end was reported by rank 2 (b).";
  EXPECT_EQ(verdict(128 + SIGKILL), expected);  // Now halayrun may have killed mpirun.
  report({1}, {"ended", std::to_string(14 << 8), "0"});
  EXPECT_EQ(verdict(14), expected);
}

TEST_F(Monitored, RankWithAnMpiErrorOfItsOwnIsBlamed) {
  report({0, 1, 2}, {"started"});
  report({2}, {"aborting"});
  monitor.tick(2s);
  report({1}, {"ended", std::to_string(9 << 8), "0"}, 2s);
  report({0}, {"aborting"}, kAbortDelay);
  mpirun_says("[a:0] *** An error occurred in Socket closed\n", kAbortDelay);
  EXPECT_EQ(verdict(6), "6 rank 2 (b) failed first: it has aborted inside MPI.");
}

TEST_F(Monitored, MpiAbortKeepsItsCodeInBothWordings) {
  for (const char* code : {"Errorcode: 5\n", "with errorcode 5.\n"}) {
    monitor = Monitor(three_ranks(), {}, false);
    mpirun_says(
        block(concat("MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\n", code)));
    EXPECT_EQ(verdict(143), "5 rank 1 (b) failed first: it called MPI_Abort.");
  }
}

TEST_F(Monitored, MpiAbortIsNamedThoughTheRanksEndIsHeardFirst) {
  report({1}, {"ended", std::to_string(5 << 8), "0"});
  mpirun_says(
      block("MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\nErrorcode: 5"));
  EXPECT_EQ(verdict(5), "5 rank 1 (b) failed first: it called MPI_Abort.");
}

TEST_F(Monitored, MpiAbortOfASplitCommunicatorNamesOnlyARankOfTheWorld) {
  const std::string first =
      "MPI_ABORT was invoked on rank 0 in communicator MPI COMM 3 SPLIT FROM 0\n";
  mpirun_says(block(first + "with errorcode 7."));
  EXPECT_EQ(verdict(7), "7 mpirun has ended the job with code 7.");
  mpirun_says(block(first + "  Proc: [[40312,1],2]\n  Errorcode: 7"));
  EXPECT_EQ(verdict(7), "7 rank 2 (b) failed first: it called MPI_Abort.");
}

TEST_F(Monitored, CrashCountsFromItsNoticeButNotForEver) {
  const auto verdict_if_another_exits = [&](int code, Duration when) {
    monitor = Monitor(three_ranks(), {}, false);
    report({0, 1, 2}, {"ready"});
    report({2}, {"crashed", std::to_string(SIGSEGV)});
    monitor.tick(when);
    EXPECT_FALSE(monitor.has_failed());
    report({0}, {"ended", std::to_string(code << 8), "0"}, when);
    report({2}, {"ended", std::to_string(SIGTERM), "1"}, when);
    return verdict(9);
  };
  const std::string crash =
      "139 rank 2 (b) failed first: it was ended by signal 11 (Segmentation fault).";
  EXPECT_EQ(verdict_if_another_exits(9, 2s), crash);
  EXPECT_EQ(verdict_if_another_exits(0, 2s), crash);
  EXPECT_EQ(verdict_if_another_exits(9, 20s), "9 rank 0 (a) failed first: it exited with code 9.");
}

TEST_F(Monitored, BrokenPipeIsNamedOnlyIfNothingElseHasFailed) {
  report({0, 1, 2}, {"started"});
  report({0}, {"ended", std::to_string(SIGPIPE), "0"});
  report({0}, {"done"});
  EXPECT_FALSE(monitor.has_all_output());
  report({1}, {"aborting"});
  EXPECT_EQ(verdict(14), "141 rank 0 (a) failed first: it was ended by signal 13 (Broken pipe).");
  report({2}, {"ended", std::to_string(3 << 8), "0"});
  EXPECT_EQ(verdict(14), "3 rank 2 (b) failed first: it exited with code 3.");
}

TEST_F(Monitored, LostHostIsNamedHoweverMpirunLearnsOfIt) {
  for (const char* text :
       {"HNP daemon   : [0] on node a\nRemote daemon: [1] on node ipv6--2001-db8--2",
        "Local host:  a\nRemote host:   Node\nDaemon exit status: 255"}) {
    monitor = Monitor({"a", "2001:db8::2", "c"}, {}, false);
    report({0, 2}, {"started", "node2"});
    report({1}, {"started", "node.example"});
    report({0}, {"ended", std::to_string(1 << 8), "0"});
    mpirun_says(concat("an earlier text\n", '\0', block(text)));
    EXPECT_EQ(monitor.take_messages(), "an earlier text\n" + block(text));
    EXPECT_EQ(
        verdict(255),
        "1 a host is down, or its processes were killed: mpirun has lost rank 1 (2001:db8::2).");
  }
}

TEST_F(Monitored, DaemonThatCannotStartIsExplainedEvenWithoutItsHost) {
  mpirun_says(block("ORTE was unable to reliably start one or more daemons."));
  EXPECT_TRUE(mentions(verdict(127), {"1 mpirun cannot start its daemon on one of the hosts."}));
}

TEST_F(Monitored, KilledSupervisorIsNamedOnceAllOthersHaveReportedTheirEnd) {
  report({0, 2}, {"started"});
  report({0}, {"ended", std::to_string(SIGTERM), "1"});
  EXPECT_EQ(verdict(128 + SIGBUS),
            "135 a rank and its supervisor were ended by signal 7. No end was reported by ranks "
            "1-2 (b).");
  report({2}, {"ended", std::to_string(SIGTERM), "1"});
  EXPECT_EQ(verdict(128 + SIGBUS),
            "135 rank 1 (b) failed first: it was ended by signal 7 (Bus error).");
  EXPECT_STREQ(monitor.finish(128 + SIGBUS, /*was_killed=*/true)->what(),
               "mpirun itself was ended by signal 7 (Bus error).");
}

TEST_F(Monitored, KilledSupervisorEndsTheJobButYieldsToARanksOwnFailure) {
  report({0, 1, 2}, {"started"});
  report({1, 2}, {"killed"}, 1s);
  EXPECT_TRUE(monitor.has_failed());
  EXPECT_FALSE(monitor.has_given_up());
  monitor.tick(4s);
  EXPECT_TRUE(monitor.has_given_up());
  EXPECT_TRUE(mentions(verdict(1), {"137 rank 1 (b) failed first: it was ended by signal 9"}));
  report({0}, {"ended", std::to_string(3 << 8), "0"}, 4s);
  EXPECT_EQ(verdict(1), "3 rank 0 (a) failed first: it exited with code 3.");
}

TEST_F(Monitored, SlowRankIsNotBlamedForTheSupervisorOfOneThatHasLeft) {
  report({0, 1, 2}, {"started"});
  report({0}, {"ended", "0", "0"});
  report({2}, {"ended", std::to_string(SIGTERM), "1"});
  EXPECT_EQ(
      verdict(128 + SIGKILL),
      "137 a rank and its supervisor were ended by signal 9. No end was reported by rank 1 (b).");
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
    report({0, 2}, {"ended", std::to_string(SIGTERM), "1"});
    mpirun_says(block(text));
    EXPECT_EQ(verdict(128 + SIGABRT), expected);
  }
}

TEST_F(Monitored, InitDoesNotWaitForARankThatHasLeft) {
  report({0, 1, 2}, {"started"});
  report({2}, {"ended", "0", "0"});
  monitor.tick(20s);
  report({0}, {"init"}, 20s);
  monitor.tick(24s);
  EXPECT_FALSE(monitor.has_given_up());
  monitor.tick(25s);
  EXPECT_EQ(verdict(0), "1 rank 2 (b) exited without calling init(), which other ranks did.");
}

TEST_F(Monitored, CodeBeyondTheSignalsIsNoSignal) {
  report({0, 1, 2}, {"started"});
  EXPECT_EQ(verdict(255), "255 mpirun has ended the job with code 255.");
}

TEST_F(Monitored, StartMayTakeItsTimeWhileItMakesProgress) {
  report({0}, {"started"}, 9s);
  monitor.tick(18s);
  EXPECT_FALSE(monitor.has_given_up());
  monitor.tick(19s);
  EXPECT_TRUE(
      mentions(monitor.finish(0)->what(), {"after 10 s, mpirun has not started ranks 1-2 (b)."}));
}

TEST_F(Monitored, HostIsLostOnlyIfAllItsRunningRanksAreSilent) {
  report({0, 1, 2}, {"started"});
  report({0}, {"ended", "0", "0"}, 1s);
  monitor.take({2, Stream::Out, "x"}, 20s);
  monitor.tick(49s);
  EXPECT_FALSE(monitor.has_given_up());
  monitor.tick(50s);
  EXPECT_TRUE(mentions(monitor.finish(0)->what(), {"for 30 s from ranks 1-2 (b)."}));
}

TEST(LostHost, LimitAndHeartbeatFollowTheSetting) {
  test::ScopedVariables variables;
  const auto limit_for = [&](const char* value) {
    variables.set("HALAY_LOST_HOST_TIME_SECONDS", value);
    return lost_host_limit();
  };
  EXPECT_EQ(limit_for(nullptr), 30s);
  EXPECT_EQ(limit_for("40"), 30s);
  EXPECT_EQ(limit_for(" 2.0 "), 1500ms);
  EXPECT_EQ(limit_for("0"), 0s);
  for (const char* bad : {"-1", "soon", "4 s", "nan", "1e10", " "})
    EXPECT_TRUE(refuses([&] { limit_for(bad); }, {"HALAY_LOST_HOST_TIME_SECONDS is ", bad}));
  EXPECT_EQ(heartbeat_interval(6s), 600ms);
  for (const Duration limit : {0s, 30s, 300s}) EXPECT_EQ(heartbeat_interval(limit), 3s);
}

TEST_F(Monitored, InitSaysWhomItWaitsFor) {
  const auto warning_at = [&](Duration now) {
    report({0, 1}, {"alive"}, now);
    monitor.tick(now);
    return monitor.take_messages();
  };
  report({0, 1, 2}, {"started"});
  report({0, 1, 2}, {"init"}, 5s);
  EXPECT_EQ(warning_at(64s), "");
  EXPECT_TRUE(mentions(warning_at(65s), {"60 s on rank 0 (a), ranks 1-2 (b)", "firewalls"}));
  report({1}, {"stopped"}, 70s);
  EXPECT_EQ(warning_at(105s), "");
  EXPECT_TRUE(mentions(monitor.finish(0)->what(), {"A signal has stopped rank 1 (b). Giving up."}));
}

}  // namespace
}  // namespace halay::launcher
