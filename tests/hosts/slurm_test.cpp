// Jobs on a Slurm cluster of the three test hosts.

#include <unistd.h>

#include <csignal>

#include "launcher/base/strings.h"
#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/hosts/testbed.h"

namespace halay::test {
namespace {

class Slurm : public Testbed {
 protected:
  void SetUp() override {
    Testbed::SetUp();
    if (IsSkipped() || HasFailure()) return;
    require(access("/usr/sbin/slurmctld", X_OK) == 0 && access("/usr/sbin/slurmd", X_OK) == 0,
            "Debian's slurmctld, slurmd and slurm-client");
    if (IsSkipped() || HasFailure()) return;
    const std::string config = folder.write(
        "slurm.conf",
        "ClusterName=test\nSlurmctldHost=testhost1\nAuthType=auth/none\nCredType=cred/none\n"
        "SlurmUser=root\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n"
        "MailProg=/bin/true\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n"
        "SlurmdParameters=config_overrides\nSlurmctldPidFile=/run/slurmctld.pid\n"
        "SlurmdPidFile=/run/slurmd.%n.pid\nStateSaveLocation=/run/slurm-state\n"
        "SlurmdSpoolDir=/run/slurm-%n\nTmpFS=/run/slurm-%n\n"
        "NodeName=testhost1 CPUs=2\nNodeName=testhost[2-3] CPUs=1\n"
        "PartitionName=all Nodes=ALL Default=YES\n");
    folder.write("cgroup.conf", "CgroupPlugin=cgroup/v1\n");  // Which it then leaves alone.
    environment_ = {"env", "SLURM_CONF=" + config, "HALAY_MPIRUN=" + GetParam().mpirun,
                    "TMPDIR=" + folder.path(), "OMPI_MCA_mpi_yield_when_idle=1"};
    serve(1, {"env", environment_[1], "/usr/sbin/slurmctld", "-D"}).await("Running as primary");
    for (int host = 1; host <= 3; ++host)
      slurmds.push_back(serve(host, {"env", environment_[1], "/usr/sbin/slurmd", "-D"}).pid());
    std::string nodes;
    const auto is_ready = [&] {
      return (nodes = Job(in_cluster({"sinfo", "-ho", "%D %t"})).output()) == "3 idle\n";
    };
    ASSERT_TRUE(soon(is_ready, std::chrono::seconds(30))) << nodes;
    folder.write("key.pub", "");  // No ssh.
  }

  Words in_cluster(const Words& command) const {
    Words words = environment_;
    launcher::append(words, command);
    return on_host(1, words);
  }

  // `halayrun ARGUMENTS...` with all three hosts allocated.
  Words allocated(const Words& arguments) const {
    Words words{"salloc", "-N3", "-n4", concat(HALAY_BIN, "/halayrun"),
                has_mpi() ? "--mpi" : "--gloo"};
    launcher::append(words, arguments);
    return in_cluster(words);
  }

  std::vector<pid_t> slurmds;

 private:
  Words environment_;
};

TEST_P(Slurm, RunsJobsInAnAllocationAndAsAStep) {
  const std::string halayrun = HALAY_BIN "/halayrun", script = "hostname; exec \"$0\" hello";
  Job all(allocated({"-np", "4", "sh", "-c", script, GetParam().scenario}));
  EXPECT_TRUE(succeeds(all, {"[1] testhost1", "[2] testhost2", "[3] testhost3",
                             "[3] rank 3 of 4 on " + backend() + " sum 10"}));

  Job some(allocated({"-H", "testhost3:2,testhost2:1", "sh", "-c", script, GetParam().scenario}));
  EXPECT_TRUE(succeeds(some, {"[0] testhost3", "[1] testhost3", "[2] testhost2", "sum 6"}));

  Job here(allocated({"-H", "localhost:3", GetParam().scenario, "hello"}));
  EXPECT_TRUE(succeeds(here, {"[2] rank 2 of 3 on shm with", " MPI sum 6"}));

  // From a terminal in a step that has taken every core.
  if (!has_mpi()) {
    const Words step = in_cluster({"srun", "-N3", "-n4", "--pty", "sh", "-c",
                                   R"([ $SLURM_PROCID != 0 ] || exec "$@")", "sh", halayrun,
                                   "--gloo", "-np", "4", GetParam().scenario, "hello"});
    Job nested({"script", "-qec", launcher::for_shell(step), "/dev/null"}, {"SHELL=/bin/sh"});
    EXPECT_TRUE(succeeds(nested, {"[3] rank 3 of 4 on " + backend() + " sum 10"}));
    return;
  }

  Job step(in_cluster({"srun", "--mpi=pmix", "-N3", "-n4", halayrun, "--timeline", "t.json",
                       GetParam().scenario, "hello"}));
  EXPECT_TRUE(succeeds(step, {"rank 3 of 4 on shm+mpi with MPI sum 10"}));
  EXPECT_TRUE(mentions(read_file(step.folder() / "t.json"), {"rank 3"}));

  // Without PMIx, Open MPI either gives up or makes each task a world of one.
  Job apart(
      in_cluster({"srun", "--mpi=none", "-N3", "-n4", halayrun, GetParam().scenario, "hello"}));
  EXPECT_NE(apart.status(), 0);
  EXPECT_EQ(apart.count(" of 1 "), 0);
  EXPECT_TRUE(mentions(
      apart.output(),
      {GetParam().mpirun == HALAY_MPIRUN ? "started 4 ranks (SLURM_STEP_NUM_TASKS), but MPI sees 1"
                                         : "PMI"}));
}

TEST_P(Slurm, NamesWhatIsKilledInMidStep) {
  for (const bool whole_host : {false, true}) {
    Job job(allocated({"-np", "4", GetParam().scenario, "churn", "real"}), {},
            std::chrono::seconds(90));
    job.await("all ranks are up");
    const std::vector<pid_t> victims =
        whole_host ? processes_on(2) : std::vector<pid_t>{job.await_number("rank 2 has pid ")};
    for (const int signal : {SIGSTOP, SIGKILL}) {
      for (const pid_t pid : victims) kill(pid, signal);
    }
    EXPECT_EQ(job.status(), whole_host ? 1 : 128 + SIGKILL);
    EXPECT_TRUE(mentions(job.output(), {whole_host ? "lost rank 2 (testhost2)"
                                                   : "rank 2 (testhost2) failed first"}));
  }
}

TEST_P(Slurm, NamesAHostThatLacksHalay) {
  shell(concat("nsenter -m -t ", slurmds.back(), " mount -t tmpfs none " HALAY_BIN));
  Job job(allocated({"-np", "4", "true"}));
  EXPECT_EQ(job.status(), has_mpi() ? 126 : 127);
  EXPECT_TRUE(
      mentions(job.output(), {has_mpi() ? "rank 3 (testhost3) cannot start: mpirun cannot run"
                                        : "testhost3 cannot run " HALAY_BIN "/halayrun"}));
}

INSTANTIATE_TEST_SUITE_P(Hosts, Slurm, testing::ValuesIn(all_launchers()),
                         testing::PrintToStringParamName());

class ElasticSlurm : public Slurm {};

TEST_P(ElasticSlurm, KeepsTrainingWithoutAHost) {
  Job job(allocated({"-np", "4", "--min-np", "2", HALAY_ELASTIC_WORKER, "--folder", folder.path(),
                     "--until", folder / "end", "--step-ms", "2"}));
  for (int rank = 0; rank < 4; ++rank) job.await(concat("resume 1 ", rank));
  kill(job.await_number("start 2 "), SIGKILL);
  job.await("(testhost2) joined. Round 3 goes on with 4 ranks");
  for (const pid_t pid : processes_on(3)) kill(pid, SIGKILL);
  job.await("Round 4 goes on with 3 ranks");
  folder.write("end", "");
  ASSERT_TRUE(succeeds(job));
  EXPECT_TRUE(has_trained_exactly(folder.path()));
}

INSTANTIATE_TEST_SUITE_P(Hosts, ElasticSlurm, testing::Values(no_mpi()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace halay::test
