#include <csignal>

#include "support/text.h"
#include "tests/jobs/trace.h"
#include "tests/report/report.h"

namespace halay::test {
namespace {

Words traced(int ranks, const Words& arguments, const std::string& path = "timeline.json") {
  Words words = scenario(ranks, arguments);
  words.insert(words.begin() + 1, {"--timeline", path});
  return words;
}

// Pretended hosts of two ranks, each with a clock of its own.
Words on_faulty_hosts(int ranks, const Words& arguments, const std::string& disk = "") {
  const std::string script =
      "n=$((HALAYRUN_RANK / 2)); exec env HALAY_HOST_ID=host$n FAULTY_CLOCK=$n \"$@\"";
  Words words{"--timeline",
              "timeline.json",
              "sh",
              "-c",
              script,
              "sh",
              "FAULTY_DISK=" + disk,
              concat("LD_PRELOAD=", HALAY_FAULTY_SYSTEM),
              scenario_program()};
  words.insert(words.end(), arguments.begin(), arguments.end());
  return on_ranks(ranks, words);
}

TEST(Threads, TraceEveryTensorOnEveryRank) {
  for (const auto& [backend, activity] : {std::pair{"HALAY_CPU_OPERATIONS=shm", "SHM_ALLREDUCE"},
                                          {"HALAY_CPU_OPERATIONS=mpi", "MPI_ALLREDUCE"}}) {
    Job job(traced(3, {"traced", "20"}), {backend});
    ASSERT_TRUE(succeeds(job));
    Trace trace(job.folder() / "timeline.json");
    EXPECT_EQ(trace.processes,
              (std::map<int, std::string>{{0, "rank 0"}, {1, "rank 1"}, {2, "rank 2"}}));
    for (int rank = 0; rank < 3; ++rank) {
      auto& spans = trace.spans[rank];
      for (const char* name : {"w1", "w2", "\"odd\\\n\xc3\xa9"}) {
        ASSERT_EQ(spans[name].size(), 20);
        EXPECT_EQ(spans[name][7].phases, (Words{"NEGOTIATE_ALLREDUCE", "FUSION_QUEUE", activity}));
        EXPECT_EQ(spans[name][7].args["bytes"], 400'000);
        EXPECT_EQ(spans[name][7].args["batch"], trace.spans[0][name][7].args["batch"]);
      }
      std::map<std::string, int> fused;
      for (const Trace::Span& batch : spans["FUSED_BATCH"]) {
        EXPECT_EQ(batch.args["bytes"], 400'000 * batch.args["tensors"].size());
        for (const nlohmann::json& name : batch.args["tensors"]) ++fused[name];
      }
      EXPECT_EQ(fused,
                (std::map<std::string, int>{{"w1", 20}, {"w2", 20}, {"\"odd\\\n\xc3\xa9", 20}}));
      EXPECT_EQ(spans["submit <b>\"all\"</b>"].size(), 20);
      EXPECT_EQ(trace.stages[rank]["STEP"], 20);
      EXPECT_EQ(trace.endings[rank], "shutdown");
      EXPECT_TRUE(std::ranges::any_of(trace.counters[rank],
                                      [](auto& c) { return c["moving"] >= 400'000; }));
      EXPECT_EQ(trace.counters[rank].back(), (nlohmann::json{{"queued", 0}, {"moving", 0}}));
      EXPECT_EQ(spans["fence"].at(0).phases, Words{"NEGOTIATE_BARRIER"});
      EXPECT_TRUE(mentions(spans["bad"].at(0).args["error"].get<std::string>(), {"shape"}));
      EXPECT_EQ(trace.slices[rank], (std::set<std::string>{"MEMCPY_IN_FUSION_BUFFER", activity,
                                                           "MEMCPY_OUT_FUSION_BUFFER"}));
    }
  }
}

TEST(Timeline, IsValidWithoutAnyOpAndForOneRank) {
  Job quiet(traced(2, {"traced", "0"}));
  EXPECT_TRUE(succeeds(quiet));
  EXPECT_EQ(Trace(quiet.folder() / "timeline.json").processes.size(), 2);
  Job alone({scenario_program(), "traced", "1"}, {"HOROVOD_TIMELINE=t.json"});
  EXPECT_TRUE(succeeds(alone));
  EXPECT_EQ(Trace(alone.folder() / "t.json").spans[0]["w1"].size(), 1);
}

TEST(Timeline, SurvivesTheEndOfAJob) {
  for (const std::string how : {"exit", "kill", "sleep"}) {
    Job job(traced(3, {"crash", how}), {kShortGrace});
    if (how == "sleep") {
      job.await("all ranks are up");
      kill(job.pid(), SIGINT);
    }
    EXPECT_NE(job.status(), 0);
    Trace trace(job.folder() / "timeline.json");
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(trace.spans[rank]["before"].size(), 1) << how;
    const nlohmann::json report = report_on({job.folder() / "timeline.json"});
    EXPECT_EQ(report["ranks"], 3);
    const Ids ids = findings_of(report);
    EXPECT_TRUE(ids.contains("failed") || ids.contains("unfinished")) << how;
  }
}

TEST(Timeline, ShowsAFailureAfterItsEnd) {
  for (const auto& [end, status] :
       {std::pair{"shutdown", 7}, {"stop", 7}, {"shutdown", 137}, {"shutdown", 0}}) {
    // Without a supervisor, the rank writes it itself.
    Job job(std::string_view(end) == "stop"
                ? under_mpirun(2, {"-x", "HALAY_TIMELINE=timeline.json", scenario_program(),
                                   "exit-late", end, concat(status)})
                : traced(2, {"exit-late", end, concat(status)}));
    EXPECT_EQ(job.status(), status);
    const std::string path = job.folder() / "timeline.json";
    EXPECT_EQ(Trace(path).endings[1], end);
    const nlohmann::json report = report_on({path});
    EXPECT_EQ(findings_of(report).contains("failed"), status != 0) << report;
    EXPECT_EQ(bool{mentions(report.dump(), {concat("rank 1 exited with status ", status)})},
              status != 0);
  }
}

TEST(Timeline, KeepsToItsLimit) {
  Job job(traced(3, {"traced", "500"}), {"HALAY_TIMELINE_MAX_BYTES=1000000"});
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("the timeline is full"), 1);
  const std::string path = job.folder() / "timeline.json";
  Trace trace(path);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_GT(trace.dropped[rank], 3 * (500 - trace.spans[rank]["w1"].size()));
  }
  EXPECT_LE(std::filesystem::file_size(path), 1'000'000);
  EXPECT_GT(std::filesystem::file_size(path), 990'000);
  EXPECT_EQ(report_on({path})["dropped_events"],
            trace.dropped[0] + trace.dropped[1] + trace.dropped[2]);
}

TEST(Timeline, OfAWindowShowsWhoWasLate) {
  Job job(scenario(3, {"window"}));
  ASSERT_TRUE(succeeds(job));
  const std::string path = job.folder() / "timeline.json";
  EXPECT_EQ(read_file(path), read_file(job.folder() / "at-stop.json"));
  Trace trace(path);
  for (int rank = 0; rank < 3; ++rank) {
    ASSERT_EQ(trace.spans[rank]["w"].size(), 11);
    EXPECT_EQ(trace.spans[rank].size(), 2);  // And the batches.
    for (std::size_t step = 0; step < 11; ++step) {
      const Trace::Span& own = trace.spans[rank]["w"][step];
      double last = 0;
      for (int other = 0; other < 3; ++other)
        last = std::max(last, trace.spans[other]["w"].at(step).begin);
      EXPECT_EQ(trace.spans[own.args["last_rank"]]["w"][step].begin, last);
      EXPECT_NEAR(own.args["waited_us"].get<double>(), last - own.begin, 0.01);
    }
  }
  EXPECT_EQ(report_on({path})["straggler"], 2);
}

TEST(Threads, StartAndStopTimelinesAtAnyTime) {
  Job job(scenario(3, {"switches"}));
  ASSERT_TRUE(succeeds(job));
  for (const char* message : {"folder.json\": No such file", "\"/dev/full\": No space left",
                              "\"\" is no path", "at least 4096", "and others stop_timeline"}) {
    EXPECT_EQ(job.count(message), 3) << job.output();
  }
  for (const auto& [file, op] :
       {std::pair{"first", "one"}, {"second", "two"}, {"third", "three"}}) {
    Trace trace(job.folder() / concat(file, ".json"));
    for (int rank = 0; rank < 3; ++rank) {
      for (const std::string name : {"one", "two", "three"})
        EXPECT_EQ(trace.spans[rank][name].size(), name == op);
      EXPECT_EQ(trace.endings[rank], "stop");
    }
  }

  Job loaded(scenario(3, {"switch-under-load"}));
  ASSERT_TRUE(succeeds(loaded));
  for (int round = 0; round < 10; ++round) {
    EXPECT_EQ(Trace(loaded.folder() / concat(round, ".json")).spans[2]["fence"].size(), 10);
  }
}

// The clocks are hours apart, and drift by 300 ms more. No rank leaves a barrier before all came.
TEST(Timeline, AlignsTheClocksOfHosts) {
  Job job(on_faulty_hosts(5, {"fences"}));
  ASSERT_TRUE(succeeds(job));
  Trace trace(job.folder() / "timeline.json");
  for (std::size_t step = 0; step < 300; ++step) {
    double last_in = 0, first_out = HUGE_VAL;
    for (int rank = 0; rank < 5; ++rank) {
      last_in = std::max(last_in, trace.spans[rank]["fence"].at(step).begin);
      first_out = std::min(first_out, trace.spans[rank]["fence"].at(step).end);
    }
    ASSERT_LT(last_in, first_out + 100'000) << step;
  }
}

// The disk goes on only once the loop has ended.
TEST(Timeline, NeverHoldsUpTheLoopForTheDisk) {
  Job job(on_faulty_hosts(3, {"traced", "300"}, "stuck"));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(Trace(job.folder() / "timeline.json").spans[2]["w1"].size(), 300);
}

TEST(Timeline, SaysOnceThatTheDiskIsFullAndKeepsWhatItHad) {
  Job job(on_faulty_hosts(3, {"traced", "300"}, "full"));
  EXPECT_TRUE(succeeds(job, {"No space left on device. The job goes on"}));
  EXPECT_EQ(job.count("cannot write the timeline"), 1);
  EXPECT_EQ(Trace(job.folder() / "timeline.json").processes.at(0), "rank 0");
}

TEST(Timeline, ABadPathStopsTheJobAtItsStart) {
  Job job(traced(2, {"hello"}, "no/such/folder.json"));
  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(
      mentions(job.output(), {"cannot write the timeline", "no/such/folder.json", "No such file"}));
}

}  // namespace
}  // namespace halay::test
