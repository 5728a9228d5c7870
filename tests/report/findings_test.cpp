// Each fault is planted in a run of a trainer. The report must find it, and nothing else.
// LiveFindings shows that today's traces still tell what the recorded ones do, as far as load
// cannot change it.

#include <sched.h>

#include <fstream>
#include <thread>

#include "tests/jobs/trace.h"
#include "tests/report/findings.h"

namespace halay::test {
namespace {

std::string first_cpu() {
  cpu_set_t cpus{};
  EXPECT_EQ(sched_getaffinity(0, sizeof(cpus), &cpus), 0);
  int cpu = 0;
  while (!CPU_ISSET(cpu, &cpus)) ++cpu;
  return std::to_string(cpu);
}

Words pinned_to_one_cpu() {
  return {"env", "OMP_NUM_THREADS=1", "taskset", "-c", first_cpu(), "sh", "-c", "$0; true"};
}

TEST_F(Findings, AreNoneInAHealthyRun) {
  const std::string one = train(1, {}), two = train(2, {});
  EXPECT_TRUE(finds({one}, {}));
  EXPECT_TRUE(finds({two}, {}, {"2 ranks on 1 host, 12 steps", "No findings"}));
  EXPECT_EQ(report.at("straggler"), nullptr);
  EXPECT_GE(report["step"]["forward_ms"], 15);
  EXPECT_GE(report["step"]["backward_ms"], 25);
  EXPECT_TRUE(
      finds({two, one}, {}, {"Scaling efficiency", "The run takes 12 steps", "against 24"}));
  const nlohmann::json& comparison = report.at("comparison");
  EXPECT_NEAR(comparison["scaling_efficiency"].get<double>(),
              comparison["baseline"]["step"]["time_ms"].get<double>() /
                  report["step"]["time_ms"].get<double>(),
              1e-4);

  Trace trace(two);
  for (int rank = 0; rank < 2; ++rank) {
    for (const char* stage : {"STEP", "FORWARD", "BACKWARD", "SYNCHRONIZE"}) {
      EXPECT_EQ(trace.stages[rank][stage], 12) << stage;
    }
    EXPECT_EQ(trace.spans[rank]["round"].at(1).args["steps"], 6);
  }
}

TEST_F(Findings, AreNoneWithAClosureOrWithGradientsAveragedByHand) {
  EXPECT_TRUE(finds({train(2, {"closure"})}, {}, {"12 steps"}));
  EXPECT_GE(report["step"]["backward_ms"], 25);
  EXPECT_TRUE(finds({train(2, {"plain-optimizer", "by-hand"})}, {}, {"each backward pass counts"}));
}

TEST_F(Findings, AreNoneInHealthyJobsOfOtherStyles) {
  for (const Words& style : {Words{"computes"},
                             {"python"},
                             {"python", "accumulation"},
                             {"python", "frozen"},
                             {"python", "long-batches"},
                             {"python", "two-models"}}) {
    EXPECT_TRUE(finds({train(2, style)}, {}, {"No findings"})) << style.back();
    EXPECT_EQ(report["pauses"].size(), 0) << text;
    EXPECT_LT(report["step"]["other_ms"], 2) << text;
  }
}

TEST_F(Findings, NameTheRankThatIsSlower) {
  const Ids ids{"straggler", "too_many_threads"};  // Three ranks had two cores.
  EXPECT_TRUE(finds({train(3, {"straggler"})}, ids, {"Rank 1 on ", "is slower than the rest"}));
  EXPECT_EQ(report.at("straggler"), 1);
  EXPECT_TRUE(
      mentions(report["findings"].back()["evidence"].get<std::string>(), {"most in forward"}));
}

TEST_F(Findings, SeeAJobThatIsBoundByCommunication) {
  const std::string slow =
      train(2, {"large-model"}, {"env", "HALAY_CPU_OPERATIONS=mpi", "HALAY_CHUNK_BYTES=512"});
  EXPECT_TRUE(
      finds({slow}, {"communication_bound"}, {"larger batch", "accumulation", "compression"}));
  EXPECT_EQ(report["tensors"][0]["name"], "grad.weight");
  EXPECT_EQ(report["tensors"][0]["bytes"], 4'000'000);
  EXPECT_TRUE(finds({train(1, {"large-model"}), slow}, {"communication_bound"}, {"With it,"}));
}

TEST_F(Findings, SeeThatNoGradientWasReduced) {
  for (const char* fault : {"plain-optimizer", "inner-step"}) {
    EXPECT_TRUE(finds({train(2, {fault, "untidy"})}, {"no_gradients"}, {"backward 12 times"}))
        << fault;
  }
}

TEST_F(Findings, SeeTooManyThreadsAndIdleCores) {
  EXPECT_TRUE(finds({train(2, {"many-threads"})}, {"too_many_threads"}, {"threads of ranks 0-1"}));
  EXPECT_TRUE(finds({train(1, {}, pinned_to_one_cpu())}, {"pinned"}, {"open to rank 0"}));
}

TEST_F(Findings, BlameOtherProcessesAndNotCommunication) {
  const Words over_mpi{"env", "HALAY_CPU_OPERATIONS=mpi", "HALAY_CHUNK_BYTES=65536"};
  EXPECT_TRUE(finds({train(2, {"large-model", "hogs"}, over_mpi)}, {"busy_cores"},
                    {"Other processes keep ranks 0-1 from their cores"}));
  EXPECT_GT(report["step"]["communication_ms"], report["step"]["compute_ms"]);

  EXPECT_TRUE(finds({train(2, {"computes", "one-hog"})}, {"busy_cores", "straggler"},
                    {"keep rank 1 from its cores", "Free its cores"}));
  EXPECT_TRUE(never_says("same work as the others"));
  EXPECT_LT(report["by_rank"][0]["cpu"]["without_core"], 0.1);
  EXPECT_NEAR(report["by_rank"][1]["cpu"]["without_core"], 0.5, 0.1);
}

TEST_F(Findings, DoNotTakeTheJobsOwnThreadsForOtherProcesses) {
  EXPECT_TRUE(finds({train(2, {"computes", "own-thread"})}, {"core_waits"}, {"busy threads"}));
  const std::string crowded = train(4, {"computes"});
  EXPECT_TRUE(finds({crowded}, {"too_many_threads"}, {"A thread waits for a core for up to"}));
  const auto of_last_ranks = [](const nlohmann::json& event) { return event["pid"] > 2; };
  EXPECT_FALSE(findings_of(report_on({without(crowded, of_last_ranks)})).contains("busy_cores"));
}

TEST_F(Findings, SeeASmallBlockingCollective) {
  EXPECT_TRUE(finds({train(2, {"uneven-passes", "blocking-loss"})}, {"small_collective"},
                    {"<i>loss</i>."}));
  EXPECT_EQ(report.at("straggler"), nullptr);
  EXPECT_TRUE(finds({train(2, {"uneven-passes"})}, {}));
}

TEST_F(Findings, SeeThatEachRankRunsTheWholeDataSet) {
  const std::string one = train(1, {"epochs"});
  const Words full{"env", "HALAY_TIMELINE_MAX_BYTES=100000"};  // After a few steps.
  EXPECT_TRUE(finds({one, train(2, {"epochs", "whole-data"}, full)}, {"unsharded"},
                    {"An epoch has 12 steps on 2 ranks"}));
  EXPECT_TRUE(finds({one, train(2, {"whole-data"}, full)}, {"unsharded"},
                    {"The run has 24 steps on 2 ranks"}));
  EXPECT_TRUE(finds({one, train(2, {"epochs"})}, {}));
}

TEST_F(Findings, SeeTimeOutsideTheModel) {
  for (const Words& faults :
       {Words{"slow-data"}, {"slow-data", "untidy"}, {"slow-data", "plain-optimizer", "by-hand"}}) {
    EXPECT_TRUE(finds({train(2, faults)}, {"outside"}, {"12 steps", "\"load <data>\""}));
    EXPECT_GE(report["step"]["other_ms"], 35);
    EXPECT_GE(report["step"]["forward_ms"], 15);
  }
}

class LiveFindings : public Findings {
 protected:
  // Each kind of event with each of its arguments. Waits, samples, and rows of gradients that left
  // during backward, come and go with the load.
  static std::set<std::string> vocabulary_of(const std::string& path) {
    std::set<std::string> words;
    for (const nlohmann::json& event : nlohmann::json::parse(std::ifstream(path))) {
      const std::string name = event.value("name", "");
      if (name == "BLOCKED" || name == "CPU_PERCENT" || name.starts_with("grad.")) continue;
      words.insert(name);
      const nlohmann::json args = event.value("args", nlohmann::json::object());
      for (const auto& [key, value] : args.items())
        words.insert(std::string(name).append(" ").append(key));
    }
    return words;
  }

  // The findings that rest on counts and settings, and not on times.
  static Ids counted_findings(const Words& traces) {
    Ids ids = findings_of(report_on(traces));
    std::erase_if(ids, [](auto& id) { return id != "no_gradients" && id != "unsharded"; });
    return ids;
  }
};

TEST_F(LiveFindings, RestOnTheEventsOfTheRecordedTraces) {
  for (const Words& faults : {Words{},
                              {"closure"},
                              {"plain-optimizer", "by-hand"},
                              {"uneven-passes", "blocking-loss"},
                              {"slow-data", "untidy"}}) {
    const std::string live = train_now(2, faults), recorded = train(2, faults);
    const std::set<std::string> words = vocabulary_of(live);
    for (const std::string& word : vocabulary_of(recorded))
      EXPECT_TRUE(words.contains(word)) << word;
    EXPECT_EQ(counted_findings({live}), Ids{});

    // A busy machine only makes the trainer's sleeps longer.
    const nlohmann::json now = report_on({live}), then = report_on({recorded});
    EXPECT_EQ(Trace(live).stages, Trace(recorded).stages);
    for (const char* stage : {"forward_ms", "backward_ms", "other_ms"}) {
      const double slept = then["step"][stage];
      EXPECT_GE(now["step"][stage], slept > 10 ? 0.7 * slept : 0) << stage;
    }
  }
}

TEST_F(LiveFindings, SeeTheFaultsThatNeedNoTimes) {
  for (const char* fault : {"plain-optimizer", "inner-step"}) {
    EXPECT_EQ(counted_findings({train_now(2, {fault, "untidy"})}), Ids{"no_gradients"}) << fault;
  }
  EXPECT_EQ(counted_findings({train_now(1, {"epochs"}), train_now(2, {"epochs", "whole-data"})}),
            Ids{"unsharded"});
  if (std::thread::hardware_concurrency() < 2) GTEST_SKIP() << "the rest needs two cores";
  EXPECT_TRUE(
      findings_of(report_on({train_now(2, {"many-threads"})})).contains("too_many_threads"));
  EXPECT_TRUE(findings_of(report_on({train_now(1, {}, pinned_to_one_cpu())})).contains("pinned"));
}

// More load only adds to what other processes take.
TEST_F(LiveFindings, SeeAnotherProcessOnTheRanksCore) {
  if (!std::ifstream("/proc/self/schedstat")) GTEST_SKIP() << "the kernel keeps no such figures";
  const std::string trace = train_now(1, {"computes", "hogs"}, {"taskset", "-c", first_cpu()});
  EXPECT_TRUE(findings_of(report_on({trace})).contains("busy_cores"));
}

}  // namespace
}  // namespace halay::test
