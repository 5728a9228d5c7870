// Jobs on hosts that are reached through ssh.

#include <csignal>
#include <thread>

#include "launcher/base/strings.h"
#include "launcher/supervise/supervisor_config.h"
#include "runtime/core/processes.h"
#include "support/text.h"
#include "tests/hosts/testbed.h"
#include "tests/jobs/trace.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* kHosts = "testhost1:2,testhost2:1,testhost3:1";

// For the effects of one death to spread before anything else is heard.
constexpr auto kHeadStart = 400ms;

class Ssh : public Testbed {
 protected:
  Words on_all(const Words& arguments) const {
    Words words{"-H", kHosts, GetParam().scenario};
    launcher::append(words, arguments);
    return halayrun(words);
  }

  // Options of mpirun for a remote shell that runs `command` rather than testhost3's daemon.
  std::string instead_of_third_daemon(std::string_view command) const {
    const std::string agent = folder.write(
        "agent", concat("#!/bin/sh\ncase $1:$* in testhost3:*--probe*) ;; testhost3:*) ", command,
                        " ;; esac\nexec ssh \"$@\"\n"));
    std::filesystem::permissions(agent, std::filesystem::perms::owner_all);
    return "-mca plm_rsh_agent " + agent;
  }

  static bool is_old() { return GetParam().mpirun != HALAY_MPIRUN; }

  static const char* daemon() {
    if (!has_mpi()) return "halayrun";
    return is_old() ? "orted" : "prted";
  }

  // Those on a host whose program's name starts with `name`.
  std::vector<pid_t> find_on(int host, std::string_view name) const {
    std::vector<pid_t> pids = processes_on(host);
    std::erase_if(pids, [&](pid_t pid) { return !process_file(pid, "comm").starts_with(name); });
    return pids;
  }

  static void signal_all(const std::vector<pid_t>& pids, int signal) {
    for (const pid_t pid : pids) kill(pid, signal);
  }

  // The job ends with `status`, its last line starts with `message`, and it leaves nothing behind.
  void expect_end(Job& job, int status, const std::string& message) const {
    EXPECT_EQ(job.status(), status) << job.output();
    EXPECT_TRUE(job.last_line().starts_with("halayrun: " + message)) << job.output();
    EXPECT_TRUE(nothing_is_left());
  }

  // Rank 1 fails in the way that the scenario "crash" calls `how`.
  void expect_blame_for(const std::string& how, int status, const std::string& reason) const {
    Job job(
        halayrun({"-H", "testhost1:1,testhost3:1,testhost2:1", GetParam().scenario, "crash", how}),
        {kShortGrace}, 30s);
    expect_end(job, status, "rank 1 (testhost3) failed first: " + reason);
  }

  // Kills all processes of the second host. What mpirun and the other ranks say depends on which
  // program dies first, but halayrun's last line must not.
  void expect_lost_host_if_first_to_die_is(std::string_view program) const {
    // Open MPI 4 ends a rank that has data queued for a dead peer, and then names no lost host.
    Job job(on_all(is_old() ? Words{"train", "never"} : Words{"churn", "real"}));
    job.await("all ranks are up");
    const auto start = std::chrono::steady_clock::now();
    const std::vector<pid_t> victims = processes_on(2), earliest = find_on(2, program);
    ASSERT_FALSE(earliest.empty());
    signal_all(victims, SIGSTOP);
    signal_all(earliest, SIGKILL);
    std::this_thread::sleep_for(kHeadStart);
    signal_all(processes_on(2), SIGKILL);
    job.status();
    EXPECT_LT(std::chrono::steady_clock::now() - start, 15s);
    expect_end(job, 1,
               concat("a host is down, or its processes were killed: ",
                      has_mpi() ? "mpirun" : "halayrun", " has lost rank 2 (testhost2)."));
  }

  testing::AssertionResult fails_with(const Words& arguments, int status,
                                      std::initializer_list<std::string_view> parts) const {
    Job job(halayrun(arguments), {}, 30s);
    if (job.status() == status) return mentions(job.output(), parts);
    return testing::AssertionFailure() << "it ended with " << job.status() << ":\n" << job.output();
  }
};

using SshWithMpi = Ssh;
using SshWithoutMpi = Ssh;

TEST_P(Ssh, PutsEachRankWhereTheDryRunSays) {
  const std::string hostfile = folder.write(
      "list", "testhost3 slots=1\r\ntesthost1:3\r\ntesthost2\r\ntesthost2\r\ntesthost2\r\n");
  Words arguments{"-np",
                  "6",
                  "--hostfile",
                  hostfile,
                  "--no-tag-output",
                  "sh",
                  "-c",
                  "echo rank $HALAYRUN_RANK: $(hostname)"};
  Job job(halayrun(arguments));
  Words lines = launcher::split(job.output(), "\n");
  std::ranges::sort(lines);
  arguments.insert(arguments.begin(), "--dry-run");
  EXPECT_EQ(lines.size(), 6) << job.output();
  EXPECT_TRUE(mentions(Job(halayrun(arguments)).output(),
                       {launcher::join(lines, "\n"), "rank 0: testhost3", "rank 5: testhost2"}));
}

TEST_P(Ssh, ContactsNothingInADryRun) {
  const auto packets = [&] { return shell_on(1, "grep -E '^(Tcp|Udp):' /proc/net/snmp"); };
  const std::string before = packets();
  Job dry(halayrun({"--dry-run", "-H", "testhost2:1,unknown:1", "true"}));
  EXPECT_TRUE(succeeds(dry, {"rank 1: unknown"}));
  EXPECT_EQ(packets(), before);
  EXPECT_EQ(Job(halayrun({"-H", "testhost2:1", "true"})).status(), 0);
  EXPECT_NE(packets(), before);
}

TEST_P(Ssh, BringsArgumentsAndVariablesIntactAndKeepsSecretsOffCommandLines) {
  const std::string mark = folder / "injected", path = "/usr/bin:/a b:/bin";
  const std::string odd = "a  b;c=d \"q\" '$(touch " + mark + ")' `touch " + mark + "` \\ *\nx\xff";
  const std::string script =
      "printf '<%s>' \"$@\" \"$ODD\" \"${EMPTY-unset}\" \"$OMPI_MCA_odd\" \"$GIVEN\" \"$PATH\" "
      "\"$PWD\""
      " >\"$0/seen$HALAYRUN_RANK\"; echo up $HALAYRUN_RANK ${#TOKEN};"
      "until [ -e \"$0/go\" ]; do sleep 0.05; done";
  const std::string secret = concat("secret-of-", getpid());
  folder.write("a $b/.keep", "");
  Words command{"env", "-C", folder / "a $b"};
  launcher::append(
      command,
      halayrun({"--verbose", "-H", kHosts, has_mpi() ? "--mpi-args=-x 'GIVEN=c d'" : "--", "sh",
                "-c", script, folder.path(), odd, "", ":", "--mca", "-x", "%41", "+"}));
  command.back() = "PATH='" + path + "' " + command.back();
  Job job(command, {has_mpi() ? "GIVEN=" : "GIVEN=c d", "ODD=" + odd,
                    "EMPTY=", "OMPI_MCA_odd=" + odd, "TOKEN=" + secret});
  for (int rank = 0; rank < 4; ++rank) job.await(concat("up ", rank, ' ', secret.size()));
  for (int host = 1; host <= 3; ++host) {
    for (const pid_t pid : processes_on(host))
      EXPECT_EQ(process_file(pid, "cmdline").find(secret), std::string::npos);
  }
  folder.write("go", "");
  EXPECT_TRUE(succeeds(job, {has_mpi() ? "-x TOKEN" : "--daemon testhost3"}));
  EXPECT_EQ(job.count(secret), 0);
  for (int rank = 0; rank < 4; ++rank) {
    EXPECT_EQ(read_file(folder / concat("seen", rank)),
              concat('<', odd, "><><:><--mca><-x><%41><+><", odd, "><><", odd, "><c d><", path,
                     "><", folder / "a $b", '>'));
  }
  EXPECT_FALSE(std::filesystem::exists(mark));
}

TEST_P(Ssh, TakesAPortAKeyAndAnIpv6Address) {
  shell("cd " + folder.path() + "; mv key 'my: key'; cp -p 'my: key' host-key");
  shell_on(2, "ip address add fd00::2/64 dev eth0 nodad");
  shell_on(1, "ip address add fd00::1/64 dev eth0 nodad");
  serve(2, {"/usr/sbin/sshd", "-De", "-p", "2222", "-h", folder / "host-key"}).await("listening");
  Job job(halayrun({"-H", "localhost:1,[fd00::2]:2", "-p", "2222", "-i", folder / "my: key",
                    GetParam().scenario, "hello"}));
  EXPECT_TRUE(succeeds(job, {"[2] rank 2 of 3 on " + backend() + " sum 6"}));
}

TEST_P(Ssh, FindsTheNetworkAmongOthers) {
  for (int host = 1; host <= 3; ++host)
    shell_on(host, "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0");
  shell_on(3, "ip link set eth0 down; ip link set eth0 name ens3; ip link set ens3 up");
  Job job(halayrun({"-H", kHosts, "sh", "-c", "echo $NCCL_SOCKET_IFNAME; exec \"$0\" hello",
                    GetParam().scenario}));
  EXPECT_TRUE(
      succeeds(job, {"[2] =eth0\n", "[3] =ens3\n", "[3] rank 3 of 4 on " + backend() + " sum 10"}));
  EXPECT_EQ(job.count("\n"), 8) << job.output();
  EXPECT_TRUE(
      fails_with({"-H", kHosts, "--network-interfaces", "eth0", "true"}, 1,
                 {"no common network interface: testhost3 has no eth0", "ens3 10.77.0.3/24"}));
}

TEST_P(Ssh, WorksThroughARouter) {
  shell_on(2,
           "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 0 | tee "
           "/proc/sys/net/ipv4/conf/*/send_redirects;"
           "ip address add 10.78.0.2/24 dev eth0");
  shell_on(3,
           "ip address flush dev eth0; ip address add 10.78.0.3/24 dev eth0; ip route add "
           "10.77.0.0/24 via 10.78.0.2");
  shell_on(1, "ip route add 10.78.0.0/24 via 10.77.0.2");
  Job job(halayrun({"-H", "localhost:1,10.78.0.3:2", GetParam().scenario, "hello"}));
  EXPECT_TRUE(succeeds(job, {"[2] rank 2 of 3 on " + backend() + " sum 6"}));
}

TEST_P(Ssh, MergesTheTimelineInOrder) {
  // Rank 0 is not where the job is launched.
  Job job(halayrun({"-H", "testhost2:1,testhost1:2,testhost3:1", "--timeline", "t.json",
                    GetParam().scenario, "traced", "20"}));
  ASSERT_TRUE(succeeds(job));
  Trace trace(job.folder() / "t.json");
  EXPECT_EQ(trace.processes.size(), 4);
  for (int step = 0; step < 20; ++step) {
    double last_begin = 0, first_end = 1e18;
    for (int rank = 0; rank < 4; ++rank) {
      last_begin = std::max(last_begin, trace.spans[rank]["w1"].at(step).begin);
      first_end = std::min(first_end, trace.spans[rank]["w1"].at(step).end);
    }
    EXPECT_LT(last_begin, first_end)
        << "an op ends before a rank has submitted it, in step " << step;
  }
}

TEST_P(Ssh, NamesTheRankThatExitsWithACode) {
  expect_blame_for("exit", 3, "it exited with code 3.");
}

TEST_P(Ssh, NamesTheRankThatIsKilled) {
  expect_blame_for("kill", 128 + SIGKILL, "it was ended by signal 9");
}

TEST_P(Ssh, NamesTheRankThatThrows) {
  expect_blame_for("throw", 128 + SIGABRT, "it was ended by signal 6");
}

TEST_P(SshWithMpi, NamesTheRankThatCallsMpiAbort) {
  expect_blame_for("abort", 5, "it called MPI_Abort.");
}

TEST_P(Ssh, NamesTheRankThatExitsWithoutShuttingDown) {
  expect_blame_for("vanish", 1, "it exited with code 0, but without");
}

TEST_P(Ssh, DeliversAllOutputToALateReader) {
  const auto read_late = [&](const std::string& script, const std::string& reader) {
    const std::string command =
        launcher::for_shell(halayrun({"-H", "testhost1,testhost2,testhost3", "sh", "-c", script}));
    return Job({"sh", "-c", concat(command, " 2>&1 | (sleep 3; ", reader, ')')}, {kShortGrace})
        .output();
  };
  EXPECT_EQ(read_late("seq 100000", "wc -l"), "300000\n");
  EXPECT_EQ(read_late("[ $HALAYRUN_RANK = 1 ] || exec sleep 50; seq 100000; exit 3",
                      "grep -v killing | tail -n 2"),
            "[1] 100000\nhalayrun: rank 1 (testhost2) failed first: it exited with code 3.\n");
}

TEST_P(Ssh, NamesARankWhoseWholeGroupIsKilled) {
  for (const auto& [rank, host] : {std::pair{1, "testhost1"}, {2, "testhost2"}}) {
    const std::string script =
        concat("\"$0\" hello; [ $HALAYRUN_RANK = ", rank, " ] && kill -9 0; sleep 50");
    Job job(halayrun({"-H", kHosts, "sh", "-c", script, GetParam().scenario}), {kShortGrace}, 30s);
    expect_end(job, 128 + SIGKILL,
               concat("rank ", rank, " (", host, ") failed first: it was ended by signal 9"));
  }
}

TEST_P(Ssh, BlamesNoOtherRankForOneThatIsKilledDuringTheStart) {
  // The second host is still starting its many ranks when the first rank dies.
  Job job(halayrun({"-H", "testhost1:1,testhost2:12", "sh", "-c",
                    "[ $HALAYRUN_RANK = 0 ] && kill -9 0; sleep 50"}),
          {kShortGrace}, 30s);
  EXPECT_EQ(job.status(), 128 + SIGKILL) << job.output();
  EXPECT_TRUE(mentions(job.last_line(),
                       {"halayrun: rank 0 (testhost1) failed first: it was ended by signal 9"}))
      << job.output();
}

TEST_P(Ssh, RefusesTwoNamesForOneHost) {
  shell("echo 10.77.0.1 alias1 >>/etc/hosts");
  EXPECT_TRUE(fails_with({"-H", "localhost,alias1,testhost2", "true"}, 2,
                         {"localhost and alias1 have the same addresses"}));
  EXPECT_TRUE(fails_with({"-H", "testhost2,10.77.0.2", "true"}, 2, {"give it one name"}));
}

TEST_P(Ssh, EndsEveryRankOnASignal) {
  for (const int signal : {SIGINT, SIGKILL}) {
    Job job(halayrun({"-H", kHosts, "sh", "-c",
                      "trap '' INT TERM; echo up $HALAYRUN_RANK; sleep 100 & wait"}),
            {kShortGrace}, 30s);
    for (int rank = 0; rank < 4; ++rank) job.await(concat("up ", rank));
    kill(job.pid(), signal);
    EXPECT_EQ(job.status(), 128 + signal);
    EXPECT_TRUE(nothing_is_left());
  }
}

TEST_P(Ssh, EndsEveryRankOnCtrlCAtATerminal) {
  const std::string typist =
      "until grep -q 'are up' output; do sleep 0.05; done; printf '\\003'; sleep 1";
  Job job({"sh", "-c", "(" + typist + ") | script -qefc \"$0\" /dev/null",
           "exec " + launcher::for_shell(on_all({"crash", "sleep"}))},
          {"SHELL=/bin/sh"}, 30s);
  EXPECT_EQ(job.status(), 128 + SIGINT) << job.output();
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(Ssh, NamesARankThatDiesInMidStepThoughOthersNoticeFirst) {
  Job job(on_all({"churn", "real"}));
  job.await("all ranks are up");
  std::vector<pid_t> supervisor = find_on(2, "halayrun");
  std::erase_if(supervisor,
                [](pid_t pid) { return mentions(process_file(pid, "cmdline"), {"--daemon"}); });
  ASSERT_EQ(supervisor.size(), 1);
  signal_all(supervisor, SIGSTOP);
  kill(job.await_number("rank 2 has pid "), SIGKILL);
  std::this_thread::sleep_for(kHeadStart);
  signal_all(supervisor, SIGCONT);
  EXPECT_EQ(job.status(), 128 + SIGKILL);
  EXPECT_TRUE(
      mentions(job.last_line(), {"rank 2 (testhost2) failed first: it was ended by signal 9"}))
      << job.output();
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(Ssh, NamesAHostThatIsKilledInMidStepDaemonFirst) {
  expect_lost_host_if_first_to_die_is(daemon());
}

TEST_P(Ssh, NamesAHostThatIsKilledInMidStepRankFirst) {
  expect_lost_host_if_first_to_die_is(is_old() ? "old_scenario" : "scenario");
}

// Open MPI 4.1 closes its ssh connections once the daemons run.
using SshThatStaysOpen = Ssh;

TEST_P(SshThatStaysOpen, NamesAHostThatIsKilledInMidStepSshdFirst) {
  expect_lost_host_if_first_to_die_is("sshd");
}

INSTANTIATE_TEST_SUITE_P(Hosts, SshThatStaysOpen, testing::Values(all_mpis()[0], no_mpi()),
                         testing::PrintToStringParamName());

TEST_P(Ssh, NamesAHostThatIsCutOffInMidStep) {
  Job job(on_all({"churn", "real"}), {"HALAY_LOST_HOST_TIME_SECONDS=4", "HALAY_GRACE_PERIOD=2"});
  job.await("all ranks are up");
  const pid_t cut_off = job.await_number("rank 3 has pid ");
  const auto start = std::chrono::steady_clock::now();
  shell("ip -n testswitch link set port3 nomaster");
  EXPECT_EQ(job.status(), 1);
  EXPECT_LT(std::chrono::steady_clock::now() - start, 25s);
  EXPECT_TRUE(mentions(job.last_line(), {"cut off", "for 4 s from rank 3 (testhost3)."}))
      << job.output();
  EXPECT_TRUE(soon(
      [&] {
        return processes_on(1).empty() && processes_on(2).empty() && !is_running(cut_off) &&
               find_on(3, daemon()).empty();
      },
      20s));
}

// TCP sends again after 3 s, and next after 6.4 s, which is later than halayrun would wait.
TEST_P(Ssh, SurvivesACutThatHealsWithinTheLimit) {
  Job job(on_all({"train", folder / "stop"}), {"HALAY_LOST_HOST_TIME_SECONDS=4.5"});
  job.await("all ranks are up");
  shell(
      "ip -n testswitch link set port3 nomaster; sleep 3.5; ip -n testswitch link set port3 master "
      "br0");
  folder.write("stop", "");
  EXPECT_TRUE(succeeds(job, {"[3] rank 3 sum 10"}));
}

TEST_P(Ssh, BringsAllInputToARankZeroElsewhere) {
  const std::string command = launcher::for_shell(
      halayrun({"-H", "testhost2:1,testhost1:1,testhost3:1", "sh", "-c", "sleep 0.5; cksum"}));
  Job job({"sh", "-c", "seq 1000000 | " + command});
  EXPECT_TRUE(succeeds(job, {"[0] " + shell("seq 1000000 | cksum"), "[2] " + shell(": | cksum")}));
}

TEST_P(Ssh, LetsRanksSaveAfterASignalOrAFailure) {
  Job preempted(on_all({"preempt", std::to_string(SIGTERM)}));
  preempted.await("all ranks are up");
  kill(preempted.pid(), SIGTERM);
  EXPECT_EQ(preempted.count("sum 10"), 4) << preempted.output();
  // Open MPI 4 ends a rank that has data queued for a dead peer.
  Job failed(halayrun({"-H", "testhost2,testhost3,testhost1", GetParam().scenario, "outlive",
                       is_old() ? "kill-in-small-op" : "kill"}));
  expect_end(failed, 128 + SIGKILL, "rank 1 (testhost3) failed first");
  EXPECT_EQ(failed.count("has saved"), 2) << failed.output();
}

TEST_P(SshWithMpi, ReturnsFromSendsToADeadRank) {
  Job job(halayrun({"-H", "testhost2,testhost3", GetParam().scenario, "send-to-the-dead"}));
  expect_end(job, 128 + SIGKILL, "rank 1 (testhost3) failed first");
  EXPECT_EQ(job.count("MPI has returned"), 1) << job.output().substr(0, 4000);
}

TEST_P(SshWithMpi, WaitsUnderMpirunForARankThatWorksOnAnotherHost) {
  Words settings = stall_limits("3");
  Words command{"env", "TMPDIR=" + folder.path(), GetParam().mpirun, "--allow-run-as-root",
                "-H",  "testhost1,testhost2",     "--mca",           "mpi_yield_when_idle",
                "1"};
  for (const std::string& setting : settings) launcher::append(command, {"-x", setting});
  launcher::append(command, {GetParam().scenario, "linger", "work"});
  Job job(on_host(1, command));
  EXPECT_TRUE(succeeds(job, {"the last rank has saved"}));
}

TEST_P(Ssh, NamesEachHostThatCannotBeReached) {
  shell("ip -n testswitch link set port3 nomaster");
  shell_on(1, "ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:03 dev eth0");
  EXPECT_TRUE(fails_with({"-H", "testhost2,testhost3,nowhere", "--start-timeout", "3", "true"}, 1,
                         {"cannot reach testhost3: no answer within 3 s", "cannot reach nowhere",
                          "Could not resolve"}));
  EXPECT_TRUE(fails_with({"-H", "testhost2", "-p", "23", "true"}, 1,
                         {"cannot reach testhost2", "refused"}));
  folder.write("key.pub", "");
  EXPECT_TRUE(
      fails_with({"-H", "testhost2", "true"}, 1, {"without a password", "Permission denied"}));
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(Ssh, NamesAHostThatCannotConnectBack) {
  shell_on(3,
           "ip rule add pref 1 ipproto tcp sport 22 lookup main; ip rule add pref 2 ipproto tcp "
           "prohibit");
  EXPECT_TRUE(
      fails_with({"-H", kHosts, "true"}, 1,
                 {"no common network interface: testhost3 (eth0 10.77.0.3/24) cannot connect",
                  "this host (eth0 10.77.0.1/24): Permission denied"}));
}

TEST_P(Ssh, NamesAHostThatLacksTheProgramOrThisHalay) {
  const std::string program = folder.write("bin/train", "#!/bin/sh\necho halayrun 0.0.9\n");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  shell_on(3, "mount -t tmpfs none " + folder / "bin");
  EXPECT_TRUE(fails_with({"-H", kHosts, program}, 127,
                         {"rank 3 (testhost3) cannot start: " + program + ": no such program"}));
  shell_on(2, concat("mount --bind ", program, ' ', HALAY_BIN "/halayrun"));
  shell_on(3, "mount -t tmpfs none " HALAY_BIN);
  EXPECT_TRUE(fails_with({"-H", kHosts, "true"}, 1,
                         {"testhost2 has Halay 0.0.9, and this host has 0.",
                          "testhost3 cannot run " HALAY_BIN "/halayrun"}));
}

TEST_P(SshWithMpi, NamesAHostWithoutRoomForTemporaryFiles) {
  shell_on(2, "mount --bind -o ro " + folder.path() + ' ' + folder.path());
  EXPECT_TRUE(fails_with({"-H", kHosts, "true"}, 1, {"on testhost2, MPI cannot keep", "TMPDIR"}));
}

TEST_P(SshWithMpi, NamesAHostThatLacksMpisDaemon) {
  const std::string agent = instead_of_third_daemon("exit 127");
  EXPECT_TRUE(fails_with(
      {"-H", kHosts, "--mpi-args", agent, "true"}, 1,
      {"cannot start its daemon ", is_old() ? "on one of the hosts" : "for rank 3 (testhost3)"}));
}

TEST_P(SshWithMpi, GivesUpOnAStartThatHangs) {
  const std::string agent = instead_of_third_daemon("exec sleep 100");
  EXPECT_TRUE(fails_with({"-H", kHosts, "--start-timeout", "5", "--mpi-args", agent, "true"}, 1,
                         {"the start takes too long: after 5 s", "rank 3 (testhost3)"}));
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(SshWithMpi, IsNotNeededForTheLineThatHorovodsUsersKnow) {
  Job job(on_host(
      1, {GetParam().mpirun, "-allow-run-as-root", "-np", "1", "-H", "localhost:1", "-x",
          "HOROVOD_TIMELINE=" + folder / "timeline.json", "-x", "OMP_NUM_THREADS=1",
          is_old() ? "-bind-to" : "--bind-to", "none", GetParam().scenario, "traced", "2"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(Trace(folder / "timeline.json").spans[0]["w1"].size(), 2);
}

TEST_P(SshWithoutMpi, LogsInOnceSetsHorovodsVariablesAndSurvivesTheLossOfItsLogins) {
  const std::string agent =
      folder.write("agent", "#!/bin/sh\necho $1 >>\"$0.log\"\nexec ssh \"$@\"\n");
  std::filesystem::permissions(agent, std::filesystem::perms::owner_all);
  const char* script =
      "echo $HOROVOD_HOSTNAME $HOROVOD_RANK/$HOROVOD_SIZE $HOROVOD_LOCAL_RANK/$HOROVOD_LOCAL_SIZE"
      " $HOROVOD_CROSS_RANK/$HOROVOD_CROSS_SIZE $UCX_NET_DEVICES; exec \"$@\"";
  Job job(halayrun({"-H", "testhost2:2,testhost1:1,testhost3:2", "sh", "-c", script, "sh",
                    GetParam().scenario, "train", folder / "stop"}),
          {"OMPI_MCA_plm_rsh_agent=" + agent});
  job.await("all ranks are up");
  const pid_t supervisor = status_of(find_on(2, "scenario").at(0)).parent;
  const std::string briefing = process_variable(supervisor, launcher::SupervisorConfig::kVariable);
  const std::string secret = launcher::SupervisorConfig::read(briefing).ticket.secret;
  ASSERT_FALSE(secret.empty());
  for (int host = 1; host <= 3; ++host) {
    for (const pid_t pid : processes_on(host))
      EXPECT_FALSE(mentions(process_file(pid, "cmdline"), {secret}));
  }
  ASSERT_EQ(find_on(1, "ssh").size(), 2);
  signal_all(find_on(1, "ssh"), SIGKILL);
  ASSERT_TRUE(soon([&] { return find_on(2, "sshd").empty() && find_on(3, "sshd").empty(); }));
  folder.write("stop", "");
  EXPECT_TRUE(succeeds(job, {"[1] testhost2 1/5 1/2 0/2 eth0", "[2] testhost1 2/5 0/1 1/3 eth0",
                             "[3] testhost3 3/5 0/2 2/3 eth0", "[4] testhost3 4/5 1/2 1/2 eth0"}));
  EXPECT_EQ(job.count("sum 15"), 5);
  EXPECT_EQ(launcher::split(read_file(agent + ".log"), "\n").size(), 2);
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(SshWithoutMpi, EndsWithoutWaitingForALoginThatIsLostInSilence) {
  Job job(halayrun({"-H", "testhost1,testhost3", "ip", "rule", "add", "ipproto", "tcp", "sport",
                    "22", "blackhole"}),
          {}, 20s);
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.output(), "");
}

TEST_P(SshWithoutMpi, ChecksTheAddressThatUcxWouldUse) {
  const Words hello{"-H", "testhost1,testhost2", HALAY_PLAIN_RANK, "hello"};
  const auto works_quietly = [&] {
    Job job(halayrun(hello));
    return job.status() == 0 && job.count("over ucx sum 3") == 2 && job.count("\n") == 2;
  };
  shell_on(1, "ip address add 10.77.0.11/24 dev eth0 label eth0:1");
  EXPECT_TRUE(works_quietly());
  shell_on(2, "ip address flush dev eth0; ip address add 10.77.0.2/24 dev eth0 label eth0:1");
  EXPECT_TRUE(fails_with(hello, 1, {"network of testhost2", "eth0 has only aliases"}));
  shell_on(2, "ip address add 10.82.0.1/24 dev eth0");
  EXPECT_TRUE(
      fails_with(hello, 1, {"network of testhost2", "first address of eth0", "reach 10.82.0.1"}));
  shell_on(1, "ip route add 10.82.0.0/24 via 10.77.0.2");
  EXPECT_TRUE(works_quietly());
}

TEST_P(SshWithoutMpi, NamesARemoteShellThatDropsOrReadsItsInput) {
  for (const char* first : {"exec </dev/null", "read line"}) {
    const std::string agent =
        folder.write("agent", concat("#!/bin/sh\n", first, "\nexec ssh \"$@\"\n"));
    std::filesystem::permissions(agent, std::filesystem::perms::owner_all);
    Job job(halayrun({"-H", "testhost1,testhost2", "--start-timeout", "3", "true"}),
            {"OMPI_MCA_plm_rsh_agent=" + agent});
    EXPECT_EQ(job.status(), 1);
    EXPECT_TRUE(mentions(job.output(), {"on testhost2, but its standard input has not arrived"}));
  }
}

TEST_P(SshWithoutMpi, NamesAHostWhoseDaemonEndsOrHangsAfterItsCheck) {
  // The daemon gets only the first line of its input.
  for (const auto& [rest, message] :
       {std::pair{"true", "rank 3 (testhost3) cannot start: halayrun has lost its daemon"},
        {"cat 3>&1 >/dev/null",
         "the start takes too long: after 2 s, halayrun has not started rank 3 (testhost3)"}}) {
    const std::string agent = folder.write(
        "agent", concat("#!/bin/sh\n[ $1 = testhost3 ] || exec ssh \"$@\"\n{ head -n 1; ", rest,
                        "; } | ssh \"$@\"\n"));
    std::filesystem::permissions(agent, std::filesystem::perms::owner_all);
    Job job(halayrun({"-H", kHosts, "--start-timeout", "2", GetParam().scenario, "hello"}),
            {"OMPI_MCA_plm_rsh_agent=" + agent, kShortGrace});
    expect_end(job, 1, message);
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, SshWithoutMpi, testing::Values(no_mpi()),
                         testing::PrintToStringParamName());

#ifdef HALAY_TORCH_TESTS
using SshTraining = Ssh;

TEST_P(SshTraining, EqualsOneProcessOnUnequalHosts) {
  Job job(halayrun({"-H", kHosts, HALAY_TORCH_TESTS,
                    "--gtest_filter=*Training.EqualsOne*:*Training.Accumulates*"}),
          {}, 200s);
  EXPECT_TRUE(succeeds(job, {"[       OK ] ", "EqualsOneProcessOnTheJointBatch"}));
}

INSTANTIATE_TEST_SUITE_P(Hosts, SshTraining, testing::Values(all_mpis()[0], no_mpi()),
                         testing::PrintToStringParamName());
#endif

INSTANTIATE_TEST_SUITE_P(Hosts, Ssh, testing::ValuesIn(all_launchers()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Hosts, SshWithMpi, testing::ValuesIn(all_mpis()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace halay::test
