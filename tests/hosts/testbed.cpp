#include "tests/hosts/testbed.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "launcher/base/strings.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "support/text.h"

namespace halay::test {
namespace {

constexpr const char* kHostsScript = HALAY_SOURCE_DIR "/benchmarks/hosts";

// $0 is the script for the hosts, and $1 the test's folder.
constexpr const char* kSetUp = R"sh(
  mount --make-rprivate /
  for place in /run /etc/ssh /dev/shm; do mount -t tmpfs -o mode=755 none $place; done
  mkdir /run/sshd
  { echo 127.0.0.1 localhost; for i in 1 2 3; do echo 10.77.0.$i testhost$i; done; } >"$1/hosts"
  mount --bind "$1/hosts" /etc/hosts
  ssh-keygen -q -t ed25519 -N '' -f "$1/key"
  echo "* $(cat "$1/key.pub")" >/etc/ssh/ssh_known_hosts
  printf '%s\n' "IdentityFile $1/key" 'KexAlgorithms curve25519-sha256' 'UserKnownHostsFile none' >/etc/ssh/ssh_config
  printf '%s\n' "HostKey $1/key" "AuthorizedKeysFile $1/key.pub" 'StrictModes no' 'UsePAM no' \
    "SetEnv HOME=$1 TMPDIR=$1" 'PidFile none' >/etc/ssh/sshd_config
  "$0" up 3
)sh";

}  // namespace

std::vector<Mpi> all_mpis() {
  return {{"OwnMpi", HALAY_MPIRUN, HALAY_SCENARIO},
          {"OpenMpi4", HALAY_OLD_MPIRUN, HALAY_OLD_SCENARIO}};
}

Mpi no_mpi() {
  return {"NoMpi", HALAY_MPIRUN, HALAY_SCENARIO, /*is_used=*/false};
}

std::vector<Mpi> all_launchers() {
  std::vector<Mpi> all = all_mpis();
  all.push_back(no_mpi());
  return all;
}

void Testbed::require(bool has, const std::string& what) {
  if (has) return;
  if (any_is_set({"HALAY_TEST_NEEDS_HOSTS"})) GTEST_FAIL() << "needs " << what;
  GTEST_SKIP() << "needs " << what;
}

void Testbed::SetUp() {
  if (geteuid() != 0) GTEST_SKIP() << "needs root, to make network namespaces";
  require(!GetParam().mpirun.empty(), "Debian's libopenmpi-dev and openmpi-bin");
  require(
      Job({"sh", "-c", "command -v ip && test -x /usr/sbin/sshd && unshare -mn true"}).status() ==
          0,
      "iproute2, openssh-server and the right to make namespaces");
  require(has_mpi() || HALAY_WITH_UCX, "UCX");
  if (IsSkipped() || HasFailure()) return;
  old_view_ = launcher::Descriptor(open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC));
  old_folder_ = launcher::Descriptor(open(".", O_RDONLY | O_CLOEXEC));
  ASSERT_EQ(unshare(CLONE_NEWNS), 0);
  Job set_up({"sh", "-ec", kSetUp, kHostsScript, folder.path()});
  ASSERT_TRUE(succeeds(set_up));
  for (int host = 1; host <= 3; ++host) serve(host, {"/usr/sbin/sshd", "-De"}).await("listening");
}

void Testbed::TearDown() {
  if (!old_view_) return;
  servers_.clear();
  for (int host = 1; host <= 3; ++host) {
    for (const pid_t pid : processes_on(host)) kill(pid, SIGKILL);
  }
  EXPECT_EQ(setns(old_view_.get(), CLONE_NEWNS), 0);
  EXPECT_EQ(fchdir(old_folder_.get()), 0);
}

Words Testbed::on_host(int host, const Words& command) {
  return {kHostsScript, concat("10.77.0.", host), "exec " + launcher::for_shell(command)};
}

Words Testbed::halayrun(const Words& arguments) const {
  // The hosts share this machine's cores, so neither MPI's waits nor LibTorch may take them all.
  Words words{"env",
              "HALAY_MPIRUN=" + GetParam().mpirun,
              "TMPDIR=" + folder.path(),
              "OMP_NUM_THREADS=1",
              "OMPI_MCA_mpi_yield_when_idle=1",
              concat(HALAY_BIN, "/halayrun")};
  if (!has_mpi()) words.emplace_back("--gloo");
  launcher::append(words, arguments);
  return on_host(1, words);
}

std::string Testbed::shell(const std::string& script) {
  Job job({"sh", "-ec", script});
  EXPECT_TRUE(succeeds(job)) << script;
  return job.output();
}

std::string Testbed::shell_on(int host, const std::string& script) const {
  const std::string sshd = std::to_string(std::next(servers_.begin(), host - 1)->pid());
  return shell(launcher::for_shell({"nsenter", "-t", sshd, "-m", "-n", "-u", "sh", "-ec", script}));
}

Job& Testbed::serve(int host, const Words& command) {
  return servers_.emplace_back(on_host(host, command));
}

std::vector<pid_t> Testbed::processes_on(int host) const {
  std::vector<pid_t> pids;
  std::istringstream list(Job({"ip", "netns", "pids", concat("testhost", host)}).output());
  for (pid_t pid = 0; list >> pid;) {
    if (std::ranges::count(servers_, pid, &Job::pid) == 0) pids.push_back(pid);
  }
  return pids;
}

testing::AssertionResult Testbed::nothing_is_left(std::chrono::seconds limit) const {
  std::string left;
  const auto is_clean = [&] {
    left.clear();
    for (int host = 1; host <= 3; ++host) {
      for (const pid_t pid : processes_on(host)) left += quote(process_file(pid, "cmdline")) + '\n';
    }
    for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
      if (file.path().filename().string().starts_with("halay")) left += file.path().string() + '\n';
    }
    return left.empty();
  };
  return soon(is_clean, limit) ? testing::AssertionSuccess() : testing::AssertionFailure() << left;
}

}  // namespace halay::test
