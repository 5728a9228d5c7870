// What the benchmarks print. How fast anything is, is not for a test to say.

#include <nlohmann/json.hpp>

#include "benchmarks/workloads.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

constexpr const char* kBench = HALAY_BIN "/halay-bench";
constexpr const char* kScale = HALAY_BIN "/halay-scale";
constexpr const char* kPeers = HALAY_SOURCE_DIR "/benchmarks/peers";
constexpr const char* kCompare = HALAY_SOURCE_DIR "/benchmarks/peers/compare";

TEST(Bench, SweepsEveryCollectiveAndDtypeBesideMpi) {
  Job job(
      on_ranks(3, {kBench, "--json", "--dtypes", "all", "--sizes", "1,300kB", "--seconds", "0"}));
  ASSERT_TRUE(succeeds(job));
  const json lines = json::parse(job.output());
  ASSERT_EQ(lines.size(), 3 * 12 * 2);
  const json factors{{"allreduce", 4.0 / 3}, {"broadcast", 1}, {"allgather", 2.0 / 3}};
  for (const json& line : lines) {
    const double algbw = line["algbw_mb_s"];
    const std::string collective = line["collective"], dtype = line["dtype"];
    EXPECT_DOUBLE_EQ(algbw, line["bytes"].get<double>() / line["us"].get<double>());
    EXPECT_DOUBLE_EQ(line["busbw_mb_s"], algbw * factors[collective].get<double>());
    EXPECT_EQ(line["mpi_us"].is_null(), collective == "allreduce" && dtype.ends_with("float16"));
  }
  EXPECT_EQ(lines[1]["bytes"], 300'000);
}

TEST(Bench, ExplainsTheBandwidthsAndRunsWithoutALauncher) {
  Job job({kBench, "--sizes", "1KiB", "--seconds", "0"});
  EXPECT_TRUE(
      succeeds(job, {"Ranks: 1", "algbw is bytes / time", "link rate", "memcpy us", " 1024 "}));
}

TEST(Bench, RefusesBadOptionsOnce) {
  for (const Words& options : {Words{"--sizes", "0"},
                               {"--sizes", "huge"},
                               {"--sizes", "1TB"},
                               {"--dtypes", "float"},
                               {"--workloads", "scalar"},
                               {"--seconds", "nan"},
                               {"--repeats", "0"},
                               {"--json", "--costs"}}) {
    Words command = on_ranks(2, {kBench});
    command.insert(command.end(), options.begin(), options.end());
    Job job(command);
    EXPECT_EQ(job.status(), 2) << job.output();
    EXPECT_TRUE(mentions(job.output(), {options.front()}));
    EXPECT_EQ(job.count("--help"), 1);
  }
}

TEST(Bench, HasThePeersWorkloads) {
  Job python({"python3", "-B", "-c",
              "import json, workloads as w; print(json.dumps(w.ALLREDUCE | w.TRAIN))"},
             {std::string("PYTHONPATH=") + kPeers});
  json own;
  for (const auto& [name, what, repeats] : bench::all_workloads()) {
    if (const auto* model = std::get_if<bench::Model>(&what)) {
      own[name] = {model->layers, model->width, model->batch, repeats};
    } else {
      own[name] = {std::get<bench::TensorList>(what).counts, repeats};
    }
  }
  EXPECT_EQ(own, json::parse(python.output()));
}

TEST(Bench, PrintsTheSuiteAsTheComparisonReadsIt) {
  Job job(on_ranks(2, {kBench, "--suite", "--json", "--repeats", "1"}), {}, 200s);
  ASSERT_TRUE(succeeds(job));
  const json figures = json::parse(job.output());
  EXPECT_EQ(figures.size(), bench::all_workloads().size());
  for (const bench::Workload& workload : bench::all_workloads())
    EXPECT_GT(figures.at(workload.name), 0);
}

TEST(Bench, FindsTheRuntimesMemoryWithinItsBudget) {
  for (const char* way : {"HALAY_CPU_OPERATIONS=shm", "HALAY_CPU_OPERATIONS=mpi"}) {
    Job job(on_ranks(2, {kBench, "--costs", "--workloads", "tiny1000", "--repeats", "1"}), {way},
            120s);
    ASSERT_TRUE(succeeds(job, {"late rank", "10,000", "tiny1000: speed-up"}));
    EXPECT_LT(job.numbers_after("broadcast 256 MB").at(0), 64);
  }
}

TEST(Bench, TriesOtherSettings) {
  Job job(on_ranks(2, {kBench, "--tuning", "--workloads", "64KiB", "--repeats", "1"}), {}, 120s);
  EXPECT_TRUE(succeeds(job, {"defaults / best", "\n64KiB ", "   HALAY_"}));
}

TEST(Compare, JudgesByTheFastestPeer) {
  const char* script = R"(
import runpy, sys
compare = runpy.run_path(sys.argv[1])
names = [*compare["SPEEDUP"], *compare["STEP_COST"]]
peers = {"slow": dict.fromkeys(names, 900.0), "fast": dict.fromkeys(names, 30.0)}
halay = dict.fromkeys(names, 1.0) | {"64KiB": 5.0, "train-wide": 1.11}
ours = {"halay": halay, "halay.torch": dict.fromkeys(names, 14.0) | {"1MiB": 16.0}}
peers["fast"] |= {"train-wide step": 2.5, "train-wide barrier": 2.0}
print("status", compare["report"](peers, ours, 2), "and", compare["report"](peers, ours, 4))
)";
  Job job({"python3", "-B", "-c", script, kCompare}, {std::string("PYTHONPATH=") + kPeers});
  EXPECT_TRUE(succeeds(job, {"6.0x, target 7x", "missed: 64KiB, 1MiB from Python, train-wide\n",
                             "every target met", "status 1 and 0"}));
  // Times stand in their own column, only where they were measured.
  EXPECT_TRUE(mentions(job.output(), {"\n step, ms" + std::string(24, ' ') + "2.5\n",
                                      "\n barrier, ms" + std::string(21, ' ') + "2.0\n"}));
  EXPECT_EQ(job.count(", ms"), 4);
}

TEST(Compare, ExplainsMistakesBeforeItInstallsAnything) {
  Job silent({kCompare, "echo", "{}"}), uneven({kCompare, "halayrun", "-np", "4", "x"});
  EXPECT_EQ(silent.status(), 2);
  EXPECT_TRUE(mentions(silent.output(), {"needs --suite --json"}));
  EXPECT_EQ(uneven.status(), 2);
  EXPECT_TRUE(mentions(uneven.output(), {"starts 4 ranks and the peers 2"}));
}

TEST(Scale, CountsBothWaysOfEachLinkOfTheBusiestRank) {
  Job job({kScale, "--ranks", "2,512,4096", "--tensors", "5"});
  ASSERT_TRUE(succeeds(job));
  // A rank has at most 16 children and a parent, and here at most 15 and a parent.
  EXPECT_EQ(job.numbers_after("\n     2").at(0), 2);
  EXPECT_EQ(job.numbers_after("\n   512").at(0), 32);
  EXPECT_EQ(job.numbers_after("\n  4096").at(0), 32);
}

}  // namespace
}  // namespace halay::test
