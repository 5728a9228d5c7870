#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "launcher/base/strings.h"
#include "launcher/placement/core_share.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

constexpr const char* kHalayrun = HALAY_BIN "/halayrun";

// A shell that runs `script`, in which "$@" is halayrun.
Words shell_with_halayrun(const std::string& script) {
  Words words{"sh", "-c", script, "sh"};
  launcher::append(words, halayrun_with({}));
  return words;
}

TEST(Launcher, EveryWayToStartIsQuiet) {
  for (const Words& command :
       {scenario(3, {"hello"}), under_mpirun(3, {scenario_program(), "hello"}),
        under_mpirun(3, {kHalayrun, scenario_program(), "hello"})}) {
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
  EXPECT_EQ(Job(on_ranks(2, {"sh", "-c", "exit $((HALAYRUN_RANK * 42))"})).status(), 42);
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
  EXPECT_TRUE(refused(under_mpirun(2, {kHalayrun, "-np", "2", "true"}), 2, "leave out -np"));
}

TEST(Launcher, RunsACommandLineOfHorovodruns) {
  const Scratch folder;
  const std::string config = folder.write("config.yaml", "params:\n  cache_capacity: 7\n");
  const char* script =
      "echo $HALAY_CACHE_CAPACITY $HALAY_FUSION_THRESHOLD $GREETING $OMPI_MCA_mpi_yield_when_idle";
  Job job({kHalayrun, "-np", "2", "-H", "localhost:4", "--mpi", "--config-file", config,
           "--cycle-time-ms", "3.5", "--fusion-threshold-mb", "2", "--binding-args=-bind-to none",
           "--mpi-args=-x 'GREETING=a b' -mca mpi_yield_when_idle 1 --tag-output", "sh", "-c",
           script});
  EXPECT_TRUE(succeeds(job, {"[0] 7 2097152 a b 1\n", "[1] 7 2097152 a b 1\n",
                             "halayrun: --cycle-time-ms has no effect: "}));
  EXPECT_EQ(job.count("\n"), 3) << job.output();
}

TEST(Launcher, PrintsACommandInADryRunThatWorksByItself) {
  Job dry(on_ranks(3, {"--dry-run", "--cache-capacity", "5", "sh", "-c",
                       "echo \"it's $HALAY_CACHE_CAPACITY\""}));
  EXPECT_TRUE(succeeds(dry, {"rank 2: localhost\n"}));
  EXPECT_EQ(Job({"sh", "-c", dry.last_line()}).count("it's 5\n"), 3);
}

TEST(Launcher, TagsEachLineAndKeepsACopyForEachRank) {
  Job job(halayrun_with({"-np", "3", "--output-filename", "logs/run 1", "sh", "-c",
                         "seq -f \"line %g of $HALAYRUN_RANK\" 20000; printf 'no end' >&2"}));
  ASSERT_EQ(job.status(), 0);
  std::array<std::string, 3> shown;
  for (const std::string& line : launcher::split(job.output(), "\n")) {
    if (line.substr(4) != "no end") shown.at(line[1] - '0') += line.substr(4) + '\n';
  }
  for (int rank = 0; rank < 3; ++rank) {
    std::string expected;
    for (int line = 1; line <= 20'000; ++line)
      expected += concat("line ", line, " of ", rank, '\n');
    const std::string folder = job.folder() / concat("logs/run 1/rank.", rank);
    EXPECT_TRUE(shown.at(rank) == expected);
    EXPECT_TRUE(read_file(folder + "/stdout") == expected);
    EXPECT_EQ(read_file(folder + "/stderr"), "no end");
    EXPECT_EQ(job.count(concat('[', rank, "] no end\n")), 1);
  }
}

TEST(Launcher, KeepsTheLateOutputOfAProcessThatARankLeavesBehind) {
  const Scratch folder;
  const char* late = R"((echo early; for i in $(seq 600); do [ -e "$0/go" ] || sleep 0.05; done
                         seq 50000; echo complaint >&2; touch "$0/done") &)";
  Job job(on_ranks(1, {"sh", "-c", late, folder.path()}), {"TMPDIR=" + folder.path()});
  ASSERT_TRUE(succeeds(job, {"early\n", "Further output of that process goes to "}));
  const std::string file = launcher::split(job.last_line(), "\"").at(1);
  folder.write("go", "");
  EXPECT_TRUE(soon([&] { return std::filesystem::exists(folder / "done"); }));
  std::string expected;
  for (int line = 1; line <= 50'000; ++line) expected += concat(line, '\n');
  // The two streams may meet anywhere.
  EXPECT_TRUE(soon([&] {
    std::string kept = read_file(file);
    const std::size_t at = kept.find("complaint\n");
    return at != std::string::npos && kept.erase(at, 10) == expected;
  }));
}

TEST(Launcher, PassesAnyBytesInAndOutWithoutTags) {
  const Scratch folder;
  std::string bytes;
  for (int i = 0; i < 300'000; ++i) bytes += static_cast<char>(i * 7 + i / 256);
  Words command{"sh", "-c", R"("$@" <"$0")", folder.write("input", bytes)};
  launcher::append(command, on_ranks(1, {"cat"}));
  EXPECT_TRUE(Job(command).output() == bytes);
}

TEST(Launcher, ShowsAProgressLineBeforeItEnds) {
  const char* script =
      "[ $HALAYRUN_RANK = 1 ] && exit; printf '\\rstep 1\\rstep 2';"
      "until [ -e seen ]; do sleep 0.05; done; echo ' done'";
  Job job(halayrun_with({"-np", "2", "sh", "-c", script}));
  job.await("step 2");
  job.folder().write("seen", "");
  EXPECT_EQ(job.output(), "[0] step 1\r[0] step 2 done\n");
}

TEST(Launcher, EndsTheJobWhenItsReaderLeaves) {
  Job job(shell_with_halayrun(
              "\"$@\" -np 2 sh -c 'echo pid $$ >>pids; exec yes' | head -n 1; cat pids"),
          {}, std::chrono::seconds(20));
  EXPECT_TRUE(succeeds(job, {"] y\n", "pid "}));
  for (const double pid : job.numbers_after("pid "))
    EXPECT_TRUE(soon([&] { return !is_running(static_cast<pid_t>(pid)); }));
}

TEST(Launcher, FailsIfTheOutputCannotBeWritten) {
  Job job(shell_with_halayrun(R"("$@" -np 2 echo hello >/dev/full)"));
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.output(), {"could not be written: No space left"}));
  Job copy(shell_with_halayrun(R"(mkdir -p logs/rank.0; ln -s /dev/full logs/rank.0/stdout;
                           "$@" -np 1 --output-filename logs echo hello)"));
  EXPECT_EQ(copy.status(), 1);
  EXPECT_TRUE(mentions(copy.output(), {"No space left", "some of its output is lost"}));
}

TEST(Launcher, NamesARankThatNeverCallsInit) {
  Job job(
      on_ranks(3, {"--start-timeout", "4", "--grace-period", "1.5", "sh", "-c",
                   "[ $HALAYRUN_RANK = 2 ] && sleep 100; exec \"$0\" hello", scenario_program()}),
      stall_limits("6"));
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.output(), {"halayrun: init() has waited 4 s"}));
  EXPECT_EQ(job.count("halay: init() cannot finish"), 2) << job.output();
  EXPECT_TRUE(
      mentions(job.last_line(), {"on ranks 0-1 (", "not been called on rank 2 (", "Giving up"}));
}

TEST(Launcher, NamesARankThatLeavesWithoutInit) {
  // mpirun notices it only if the others are in MPI_Init by then. Otherwise halayrun must. Both
  // jobs mostly wait, so they run side by side.
  const auto with_start = [](const std::string& start) {
    return on_ranks(3, {"sh", "-c", start + "; exec \"$0\" hello", scenario_program()});
  };
  Job leaves_late(with_start("[ $HALAYRUN_RANK = 2 ] && exec sleep 2"));
  Job leaves_early(with_start(
      "[ $HALAYRUN_RANK = 2 ] && echo $PPID >supervisor && exit;"
      "until [ -s supervisor ] && [ ! -e /proc/$(cat supervisor) ]; do sleep 0.05; done"));
  for (Job* job : {&leaves_late, &leaves_early}) {
    EXPECT_NE(job->status(), 0);
    EXPECT_TRUE(mentions(job->last_line(), {"rank 2 (", "exited without calling init()"}))
        << job->output();
  }
}

TEST(Launcher, BlamesNoRankIfMpirunIsKilled) {
  const Scratch leftovers;
  Job job(on_ranks(1, {"sh", "-c", "echo pid $$; exec sleep 50"}), {"TMPDIR=" + leftovers.path()});
  const pid_t rank = job.await_number("pid ");
  const pid_t mpirun =
      std::stoi(read_file(concat("/proc/", job.pid(), "/task/", job.pid(), "/children")));
  kill(mpirun, SIGKILL);
  EXPECT_EQ(job.status(), 128 + SIGKILL);
  EXPECT_TRUE(mentions(job.last_line(), {"mpirun itself was ended by signal 9"})) << job.output();
  EXPECT_TRUE(soon([&] { return !is_running(rank); }));
}

TEST(Launcher, HasItsRanksRefuseAnotherVersion) {
  const Scratch folder;
  const std::string forger = folder.write(
      "mpirun", concat("#!/bin/sh\nexport HALAYRUN_BRIEFING=0.0.9,${HALAYRUN_BRIEFING#*,}\nexec ",
                       launcher::for_shell({HALAY_MPIRUN}), " \"$@\"\n"));
  std::filesystem::permissions(forger, std::filesystem::perms::owner_all);
  Job job(on_ranks(1, {"true"}), {"HALAY_MPIRUN=" + forger});
  EXPECT_EQ(job.status(), 1);
  EXPECT_TRUE(mentions(job.last_line(), {"cannot start", "this host has 0.0.9"}));
}

TEST(Launcher, HoldsTheRanksBackForASlowReaderAndDropsNothing) {
  const char* script =
      "\"$@\" -np 3 --no-tag-output sh -c"
      " 'echo pid $PPID >&2; head -c 30000000 /dev/zero; touch written'"
      " | { until [ -e read ]; do sleep 0.05; done; echo bytes $(wc -c); }";
  Job job(shell_with_halayrun(script));
  job.await("pid ");
  std::this_thread::sleep_for(std::chrono::seconds(2));
  EXPECT_FALSE(std::filesystem::exists(job.folder() / "written"));
  for (const pid_t pid : descendants_of(job.pid())) {
    const std::string status = process_file(pid, "status");
    const std::size_t at = status.find("VmHWM:");
    EXPECT_LT(at == std::string::npos ? 0 : std::stol(status.substr(at + 6)), 50'000) << status;
  }
  job.folder().write("read", "");
  EXPECT_TRUE(succeeds(job, {"bytes 90000000\n"}));
}

TEST(Launcher, WaitsForTheOutputOfAProgramsFilter) {
  Job job(on_ranks(2, {"sh", "-c", "echo last words | (sleep 1; cat) & exit"}));
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.output(), "last words\nlast words\n");
}

TEST(Launcher, LeavesInputThatNobodyReadsAndTakesAClosedOne) {
  for (const char* script :
       {R"(yes | "$@" -np 2 echo done)", R"("$@" -np 2 sh -c 'cat; echo done' <&-)"}) {
    Job job(shell_with_halayrun(script));
    EXPECT_TRUE(succeeds(job, {"[0] done", "[1] done"}));
  }
}

TEST(Launcher, SaysWhyThereIsNoTimeline) {
  const Words wrapper{kHalayrun, "--timeline", "t.json"};
  for (Words command : {on_ranks(2, {"--timeline", "t.json"}), wrapper}) {
    Words without_init = command;
    without_init.emplace_back("true");
    Job job(without_init);
    EXPECT_EQ(job.status(), 0);
    EXPECT_TRUE(soon([&] {
      return mentions(job.output(), {"no timeline was written", "t.json", "did not call"});
    }));
    launcher::append(command, {scenario_program(), "hello"});
    EXPECT_EQ(Job(command).count("no timeline"), 0);
  }
  Job failed(on_ranks(2, {"--timeline", "missing/t.json", scenario_program(), "hello"}));
  EXPECT_TRUE(mentions(failed.output(), {"since init() did not succeed"}));
  EXPECT_TRUE(mentions(failed.last_line(), {"cannot write the timeline", "No such file"}));
}

TEST(Launcher, KeepsTheRanksOffTheNetwork) {
  Job job(scenario(3, {"crash", "sleep"}));
  job.await("all ranks are up");
  // The sockets of all but mpirun, which listens on every address and cannot be told not to.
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
      if ((i != 1 || runs_without_mpi()) && target.starts_with("socket:["))
        inodes.insert(target.substr(8, target.size() - 9));
    }
  }
  EXPECT_EQ(family.size(), 8);  // With mpirun or the daemon, and a supervisor for each rank.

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
  EXPECT_EQ(checked == 0, runs_without_mpi());
  EXPECT_FALSE(inodes.empty());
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

TEST_F(Placement, IsShownOnRequest) {
  const Lines lines = places(on_ranks(2, {"--verbose"}));
  EXPECT_EQ(
      lines.count(concat("halayrun: rank 1 (", machine_name(), "): CPUs ", second, "; 1 thread")),
      1);
}

TEST_F(Placement, KeepsToTheLimitOfACgroup) {
  if (Job({"unshare", "--mount", "true"}).status() != 0) GTEST_SKIP() << "needs root";
  // Only in a view of its own, and for either version of cgroups.
  const std::string script =
      "for top in $(awk '$3 ~ /^cgroup/ {print $2}' /proc/mounts); do mount -t tmpfs none $top &&"
      " echo 150000 100000 >$top/cpu.max; done; exec \"$@\"";
  Words limited{"unshare", "--mount", "sh", "-c", script, "sh"};
  launcher::append(limited, on_ranks(1, {}));
  EXPECT_EQ(places(limited), Lines{"1 " + both});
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
