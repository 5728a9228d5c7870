// Each fault is planted in a real run. The report must find it, and nothing else.

#include <sched.h>

#include <deque>
#include <regex>

#include "tests/jobs/trace.h"
#include "tests/report/report.h"

namespace halay::test {
namespace {

class Findings : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(sched_getaffinity(0, sizeof(cpus_), &cpus_), 0);
    if (cpu_count() < 2) GTEST_SKIP() << "two ranks on one core are never healthy";
  }

  int cpu_count() const { return CPU_COUNT(&cpus_); }

  std::string first_cpu() const {
    int cpu = 0;
    while (!CPU_ISSET(cpu, &cpus_)) ++cpu;
    return std::to_string(cpu);
  }

  // Returns the trace's path.
  std::string train(int ranks, const Words& faults, Words wrapper = {}) {
    wrapper.insert(wrapper.begin(), {"--timeline", "t.json"});
    wrapper.emplace_back(HALAY_TRAINER);
    wrapper.insert(wrapper.end(), faults.begin(), faults.end());
    Job& job = jobs_.emplace_back(on_ranks(ranks, wrapper));
    EXPECT_TRUE(succeeds(job));
    return job.folder() / "t.json";
  }

  testing::AssertionResult finds(const Words& traces, const Ids& ids,
                                 std::initializer_list<std::string_view> words = {}) {
    report = report_on(traces);
    const std::string text = Job(report_command(traces)).output();
    if (findings_of(report) == ids)
      return mentions(std::regex_replace(text, std::regex("\\s+"), " "), words);
    return testing::AssertionFailure() << text;
  }

  nlohmann::json report;

 private:
  cpu_set_t cpus_{};
  std::deque<Job> jobs_;
};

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

TEST_F(Findings, NameTheRankThatIsSlower) {
  const Ids ids = cpu_count() < 3 ? Ids{"straggler", "too_many_threads"} : Ids{"straggler"};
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
  EXPECT_TRUE(finds(
      {train(1, {},
             {"env", "OMP_NUM_THREADS=1", "taskset", "-c", first_cpu(), "sh", "-c", "$0; true"})},
      {"pinned"}, {"open to rank 0"}));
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

}  // namespace
}  // namespace halay::test
