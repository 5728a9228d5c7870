#include <algorithm>
#include <set>

#include "launcher/placement.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

constexpr const char* kHalayrun = HALAY_BIN "/halayrun";

Words mpirun(const Words& rest) {
  Words words{HALAY_MPIRUN, "--allow-run-as-root", "--oversubscribe"};
  words.insert(words.end(), rest.begin(), rest.end());
  return words;
}

TEST(Launcher, EveryWayToStartIsQuiet) {
  for (const Words& command :
       {scenario(3, {"hello"}), mpirun({"-np", "3", scenario_program(), "hello"}),
        mpirun({"-np", "3", kHalayrun, scenario_program(), "hello"})}) {
    Job job(command);
    EXPECT_TRUE(succeeds(job));
    EXPECT_EQ(job.count(" of 3 on shm with MPI sum 6\n"), 3);
    EXPECT_EQ(job.count("\n"), 3) << job.output();
  }
}

TEST(Launcher, PassesArgumentsOnIntact) {
  Job job(on_ranks(1, {"printf", "[%s]", "a b", "", ":", "--mca", "-np", "--timeline", "--",
                       "$HOME", "'\"\\", "--help", "x\ny"}));
  EXPECT_EQ(job.output(), "[a b][][:][--mca][-np][--timeline][--][$HOME]['\"\\][--help][x\ny]");
}

TEST(Launcher, PassesExitCodesOn) {
  EXPECT_EQ(Job(on_ranks(2, {"sh", "-c", "exit $((OMPI_COMM_WORLD_RANK * 42))"})).status(), 42);
  EXPECT_EQ(Job({kHalayrun, "sh", "-c", "exit 7"}).status(), 7);
}

TEST(Launcher, ExplainsMistakes) {
  const auto refused = [](const Words& command, int status, std::string_view reason) {
    Job job(command);
    EXPECT_EQ(job.status(), status);
    return mentions(job.output(), {reason});
  };
  EXPECT_TRUE(refused(on_ranks(2, {"./missing"}), 127, "./missing: no such program"));
  EXPECT_TRUE(refused(on_ranks(2, {"/etc/passwd"}), 126, "not an executable file"));
  EXPECT_TRUE(refused(on_ranks(2, {}), 2, "no program"));
  EXPECT_TRUE(refused(on_ranks(0, {"true"}), 2, "not in range"));
  EXPECT_TRUE(refused(on_ranks(2, {"--typo", "true"}), 2, "unknown option --typo"));
  EXPECT_TRUE(refused(mpirun({"-np", "2", kHalayrun, "-np", "2", "true"}), 2, "leave out -np"));
}

TEST(Launcher, KeepsTheRanksOffTheNetwork) {
  Job job(scenario(3, {"crash", "sleep"}));
  job.await("all ranks are up");
  // The ranks' sockets. mpirun listens for daemons on every address, and cannot be told not to.
  std::vector<std::string> family{std::to_string(job.pid())};
  std::set<std::string> inodes;
  for (std::size_t i = 0; i < family.size(); ++i) {
    const std::filesystem::path process = "/proc/" + family[i];
    for (const auto& task : std::filesystem::directory_iterator(process / "task")) {
      std::istringstream children(read_file(task.path() / "children"));
      for (std::string child; children >> child;) family.push_back(child);
    }
    for (const auto& descriptor : std::filesystem::directory_iterator(process / "fd")) {
      std::error_code ignored;
      const std::string target = std::filesystem::read_symlink(descriptor, ignored);
      if (i >= 2 && target.starts_with("socket:["))
        inodes.insert(target.substr(8, target.size() - 9));
    }
  }
  EXPECT_EQ(family.size(), 5);

  int checked = 0;
  std::istringstream table(read_file("/proc/net/tcp") + read_file("/proc/net/tcp6"));
  for (std::string line; std::getline(table, line);) {
    std::istringstream row(line);
    std::array<std::string, 10> fields;
    for (std::string& field : fields) row >> field;
    if (!inodes.contains(fields[9])) continue;
    ++checked;
    EXPECT_TRUE(fields[1].starts_with("0100007F:")) << "not on loopback: " << line;
  }
  EXPECT_GT(checked, 0);
}

// Jobs inside an affinity mask of two cores.
class Placement : public testing::Test {
 protected:
  using Lines = std::multiset<std::string>;

  void SetUp() override {
    const std::vector<Core> cores = allowed_cores(0);
    if (cores.size() < 2) GTEST_SKIP() << "needs two cores";
    first = std::to_string(cores[0][0]);
    second = std::to_string(cores[1][0]);
    both = first + (cores[1][0] == cores[0][0] + 1 ? "-" : ",") + second;
  }

  /// Each rank's "threads cpus".
  Lines places(const Words& launcher, const Words& settings = {}) const {
    Words words{"taskset", "-c", both};
    words.insert(words.end(), launcher.begin(), launcher.end());
    words.insert(
        words.end(),
        {"sh", "-c", "echo $OMP_NUM_THREADS $(grep Cpus_allowed_list /proc/$$/status | cut -f2)"});
    Job job(words, settings);
    std::istringstream output(job.output());
    Lines lines;
    for (std::string line; std::getline(output, line);) lines.insert(line);
    return lines;
  }

  std::string first, second, both;
};

TEST_F(Placement, SharesTheCoresAmongTheRanks) {
  EXPECT_EQ(places(on_ranks(1, {})), Lines{"2 " + both});
  EXPECT_EQ(places(on_ranks(2, {})), (Lines{"1 " + first, "1 " + second}));
  EXPECT_EQ(places(on_ranks(4, {})).count("1 " + both), 4);
}

TEST_F(Placement, IsTheSameUnderMpirunAndSrun) {
  EXPECT_EQ(places({HALAY_MPIRUN, "--allow-run-as-root", "-np", "1", kHalayrun}),
            Lines{"2 " + both});
  // The first shell stands in for Slurm's step daemon, and the second for the user's script.
  const Words shell{"sh", "-c", "\"$@\"; true", "sh"};
  Words step = shell;
  step.insert(step.end(), {"env", "SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_TASKS_PER_NODE=2(x2)",
                           "SLURM_NODEID=1", "SLURM_LOCALID=1"});
  step.insert(step.end(), shell.begin(), shell.end());
  step.emplace_back(kHalayrun);
  EXPECT_EQ(places(step), Lines{"1 " + second});
}

TEST_F(Placement, LetsTheUsersSettingsWin) {
  EXPECT_EQ(places(on_ranks(2, {}), {"OMP_NUM_THREADS=2"}).count("2 " + both), 2);
  EXPECT_EQ(places(on_ranks(1, {}), {"OMP_NUM_THREADS=1"}), Lines{"1 " + both});
  EXPECT_EQ(places(on_ranks(2, {}), {"MKL_NUM_THREADS=2"}).count("1 " + both), 2);
  EXPECT_EQ(places(on_ranks(2, {"--no-bind"})).count("1 " + both), 2);
  EXPECT_EQ(places(on_ranks(2, {}), {"GOMP_CPU_AFFINITY=0"}).count("1 " + both), 2);
  const Lines bound =
      places({HALAY_MPIRUN, "--allow-run-as-root", "--bind-to", "core", "-np", "1", kHalayrun});
  EXPECT_EQ(
      std::ranges::count_if(bound, [](const std::string& line) { return line.starts_with("1 "); }),
      1);
}

TEST(Launcher, ListsWhatIsBuilt) {
  for (const char* flag : {"--check-build", "-cb"}) {
    Job job({HALAY_BIN "/halayrun", flag}, {"CUDA_VISIBLE_DEVICES="});
    EXPECT_TRUE(succeeds(job, {"Halay 0.", "[X] Shared memory", "[X] MPI (Open MPI v",
                               HALAY_WITH_NCCL ? "[X] NCCL 2." : "[ ] NCCL", "    none: "}));
  }
}

}  // namespace
}  // namespace halay::test
