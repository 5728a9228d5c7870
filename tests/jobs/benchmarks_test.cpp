// What the benchmarks print. How fast anything is, is not for a test to say.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "benchmarks/workloads.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

constexpr const char* kBench = HALAY_BIN "/halay-bench";
constexpr const char* kScale = HALAY_BIN "/halay-scale";
constexpr const char* kBenchmarks = HALAY_SOURCE_DIR "/benchmarks";
constexpr const char* kPeers = HALAY_SOURCE_DIR "/benchmarks/peers";
constexpr const char* kCompare = HALAY_SOURCE_DIR "/benchmarks/peers/compare";

TEST(Bench, SweepsEveryCollectiveBesideMpi) {
  Job job(on_ranks(3, {kBench, "--json", "--shared", "--dtypes", "int64,bfloat16", "--sizes",
                       "1,300kB", "--seconds", "0"}));
  ASSERT_TRUE(succeeds(job));
  const json lines = json::parse(job.output());
  ASSERT_EQ(lines.size(), 9 * 2 * 2 + 1);
  const json factors{{"allreduce", 4.0 / 3}, {"broadcast", 1}, {"reduce", 1}, {"send", 1}};
  for (const json& line : lines) {
    const double algbw = line["algbw_mb_s"];
    const std::string collective = line["collective"];
    EXPECT_DOUBLE_EQ(algbw, line["bytes"].get<double>() / line["us"].get<double>());
    EXPECT_DOUBLE_EQ(line["busbw_mb_s"], algbw * factors.value(collective, 2.0 / 3));
    EXPECT_EQ(line["shared_us"].is_null(), collective == "barrier");
    EXPECT_EQ(line["mpi_us"].is_null(),
              collective.find("reduce") != std::string::npos && line["dtype"] == "bfloat16");
  }
  EXPECT_EQ(lines[1]["bytes"], 300'000);
  EXPECT_EQ(lines.back()["collective"], "barrier");
}

TEST(Bench, SumsEveryDtypeBesideMpi) {
  Job job(on_ranks(2, {kBench, "--json", "--collectives", "allreduce,reducescatter,reduce",
                       "--dtypes", "all", "--sizes", "30kB", "--seconds", "0"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(json::parse(job.output()).size(), 3 * 12);
  EXPECT_EQ(job.count(R"("mpi_us":null)"), 3 * 2);
}

TEST(Bench, DrawsItsSweepWithOtherLibrariesLines) {
  const char* script = R"(
import json, subprocess, sys, xml.etree.ElementTree as xml
def points(library, dtype, collective, *sizes):
    case = {"library": library, "dtype": dtype, "collective": collective}
    return [{**case, "bytes": size, "us": size / 1e6} for size in sizes]
json.dump(points("<A & B>", "float32", "gather", 4, 1024, 65536, 1 << 30)
          + points("other dtype", "int8", "gather", 1024)
          + points("not swept", "float32", "send", 1024), open("peers.json", "w"))
subprocess.run([*sys.argv[1:], "--collectives", "allreduce,gather,barrier", "--seconds", "0",
                "--sizes", "1KiB,64KiB", "--svg", "sweep.svg", "--also-draw", "peers.json,peers.json"],
               check=True, stdout=subprocess.DEVNULL)
svg = xml.parse("sweep.svg").getroot()
print("legend", [text.text for text in svg.findall("{*}text")[1:]])
for panel in svg.findall("{*}g[@transform]"):
    lines = [path.get("d") for path in panel.findall("{*}svg/{*}path")]
    print(panel[0].text, "has", len(lines), "lines")
print("the peer's is", lines[0])
)";
  Words command{"python3", "-c", script};
  std::ranges::copy(on_ranks(2, {kBench}), std::back_inserter(command));
  Job job(command);
  // The peer's 1,000 GB/s are the top of its panel, and its two swept sizes the ends.
  EXPECT_TRUE(
      succeeds(job, {"legend ['Halay (C++)', 'MPI (C++)', 'memcpy', '<A & B> ']",
                     "allreduce has 3 lines\ngather has 4 lines\nthe peer's is M0 0L834 0\n"}));
}

TEST(Bench, NamesAFileThatItCannotUseBeforeItSweeps) {
  Job unwritable({kBench, "--svg", "no/sweep.svg"});
  Job unreadable({kBench, "--svg", "sweep.svg", "--also-draw", kCompare});
  EXPECT_EQ(unwritable.status(), 1);
  EXPECT_TRUE(mentions(unwritable.output(), {"cannot write no/sweep.svg: No such file"}));
  EXPECT_EQ(unreadable.status(), 1);
  EXPECT_TRUE(mentions(unreadable.output(), {"cannot read the figures in ", kCompare}));
  EXPECT_EQ(unwritable.count("algbw") + unreadable.count("algbw"), 0);
}

TEST(Bench, ExplainsTheBandwidthsAndRunsWithoutALauncher) {
  Job job({kBench, "--shared", "--sizes", "1KiB", "--seconds", "0"});
  EXPECT_TRUE(succeeds(
      job, {"Ranks: 1", "algbw is bytes / time", "link rate", "memcpy us", "shared us", " 1024 "}));
}

TEST(Bench, RefusesBadOptionsOnce) {
  for (const Words& options : {Words{"--sizes", "0"},
                               {"--sizes", "huge"},
                               {"--sizes", "1TB"},
                               {"--dtypes", "float"},
                               {"--workloads", "scalar"},
                               {"--seconds", "nan"},
                               {"--repeats", "0"},
                               {"--also-draw", "peers.json"},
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

TEST(Strongest, JudgesByTheBestPeerOfEachSize) {
  const char* script = R"(
import runpy, sys
strongest = runpy.run_path(sys.argv[1] + "/strongest")
columns = {4: {"halay.torch": 4, "A": 1, "B": 2}, 65536: {"halay.torch": 10, "A": 20, "B": 12},
           256_000_000: {"halay.torch": 10, "A": 14}}
print(strongest["report"]("bfloat16", ["halay.torch", "A", "B"], columns))
)";
  Job job({"python3", "-B", "-c", script, kPeers}, {std::string("PYTHONPATH=") + kPeers});
  EXPECT_TRUE(succeeds(job, {"4B        64KiB        256MB\n", "12.0            -\n",
                             "A            B            A\n", "0.25x        1.20x        1.40x\n",
                             "['bfloat16 64KiB']"}));
}

TEST(Link, BoundsEachCollectiveByTheBusiestHost) {
  // 12 MB take 12,000 us at 8,000 Mbit/s, so a share is the part of them that the host must move.
  const char* script = R"(
import json, subprocess, sys
def run(layout, *names):
    lines = [{"collective": name, "bytes": 12e6, "us": 12e3, "mpi_us": None} for name in names]
    done = subprocess.run([sys.executable, sys.argv[1] + "/link_share.py", "8000"], text=True,
                          input=f"{layout}\n{json.dumps(lines)}\n", stdout=subprocess.PIPE)
    print(*done.stdout.split(), "status", done.returncode)
run("3,1,2", "allreduce", "broadcast", "allgather", "reducescatter", "alltoall", "gather")
run("1,1", "allreduce", "reduce", "send")
run("1,1")
)";
  Job job({"python3", "-c", script, kBenchmarks});
  EXPECT_TRUE(succeeds(job, {"3,1,2 133.3% 100.0% 83.3% 83.3% 150.0% 50.0% missed 85%: allgather",
                             "gather on 3,1,2 status 1", "100.0% every target of 85% met status 0",
                             "no bytes were timed on 1,1", "status 2"}));
}

TEST(Transports, JudgesUcxByTheMedianOfTheRounds) {
  const char* script = R"(
import runpy, sys
report = runpy.run_path(sys.argv[1] + "/transports")["report"]
def runs(*times):
    return [{("gather", 8): us} for us in times]
print("status", report(runs(10, 1, 10), runs(11, 11, 99)), report(runs(10), runs(12)))
)";
  Job job({"python3", "-B", "-c", script, kBenchmarks});
  EXPECT_TRUE(succeeds(job, {"0.91x\nevery target met", "0.83x  MISSED", "status 0 1"}));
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
