#include <csignal>

#include "tests/jobs/trace.h"

namespace halay::test {
namespace {

Words traced(int ranks, const Words& arguments, const std::string& path = "timeline.json") {
  Words words = scenario(ranks, arguments);
  words.insert(words.begin() + 1, {"--timeline", path});
  return words;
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
      int fused = 0;
      for (const Trace::Span& batch : spans["FUSED_BATCH"])
        fused += batch.args["tensors"].get<int>();
      EXPECT_EQ(fused, 60);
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
    Job job(traced(3, {"crash", how}));
    if (how == "sleep") {
      job.await("all ranks are up");
      kill(job.pid(), SIGINT);
    }
    EXPECT_NE(job.status(), 0);
    Trace trace(job.folder() / "timeline.json");
    for (int rank = 0; rank < 3; ++rank) EXPECT_EQ(trace.spans[rank]["before"].size(), 1) << how;
  }
}

TEST(Timeline, KeepsToItsLimit) {
  Job job(traced(2, {"traced", "100"}), {"HALAY_TIMELINE_MAX_BYTES=50000"});
  EXPECT_TRUE(succeeds(job, {"the timeline is full"}));
  EXPECT_GT(Trace(job.folder() / "timeline.json").dropped, 0);
  EXPECT_LT(std::filesystem::file_size(job.folder() / "timeline.json"), 53'000);
}

TEST(Timeline, ABadPathStopsTheJobAtItsStart) {
  Job job(traced(2, {"hello"}, "no/such/folder.json"));
  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(
      mentions(job.output(), {"cannot write the timeline", "no/such/folder.json", "No such file"}));
}

}  // namespace
}  // namespace halay::test
