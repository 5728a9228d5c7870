// What the report expects of a sharded update and of PowerSGD, on traces whose figures are known.

#include "tests/report/findings.h"
#include "tests/report/made_up_job.h"

namespace halay::test {
namespace {

class Exchanges : public Findings {
 protected:
  testing::AssertionResult gives(const MadeUpJob& job, const Ids& ids,
                                 std::initializer_list<std::string_view> words = {}) {
    return finds({folder.write("t.json", job.trace())}, ids, words);
  }

  /// In milliseconds, or -1 if the report has no figure.
  double expected(const MadeUpJob& job, const char* option) {
    const nlohmann::json step =
        report_on({folder.write("t.json", job.trace())})["expected_step_ms"].at(option);
    return step.is_null() ? -1 : step.get<double>();
  }

  static MadeUpJob with(MadeUpJob job, const nlohmann::json& facts) {
    job.optimizer.update(facts);
    return job;
  }

  // Steps of 100 ms and of 1000 ms.
  const MadeUpJob one_host{};
  const MadeUpJob slow_link{.hosts = 2, .update = 4, .moving = 966, .blocked = 936};
  // What the model adds for these nine tensors and 8 million elements.
  static constexpr double kSharding = 0.009, kCopy = 1.602, kLowRank = 8.12, kFp16 = 1.602;
  // On one host, a reduce-scatter and a gather each take 0.9 of the allreduce's 8 ms.
  static constexpr double kHalf = 7.2;
  static constexpr double kExact = 0.01;
};

TEST_F(Exchanges, ShardingSavesTheOtherRanksShares) {
  EXPECT_TRUE(gives(one_host, {"repeated_update"},
                    {"by about 10%, from 100 ms to 90.4 ms", "whole update of AdamW",
                     "Give the optimizer sharded=True."}));
  EXPECT_TRUE(never_says("PowerSGD"));
  EXPECT_NEAR(expected(one_host, "sharded"), 100 - 16 - 8 + 2 * kHalf + kSharding, kExact);
  EXPECT_NEAR(expected({.ranks = 4}, "sharded"), 100 - 24 - 8 + 2 * kHalf + kSharding, kExact);
  EXPECT_TRUE(gives({.language = "c++"}, {"repeated_update"}, {".sharded = true"}));
  EXPECT_TRUE(gives({.second_optimizer = {{"class", "SGD"}}}, {"repeated_update"},
                    {"the whole update, which", "Give each optimizer"}));
}

TEST_F(Exchanges, BackwardCannotHideTheGather) {
  // Half of the traffic moves behind the update, and the last batch is half as long.
  const MadeUpJob hidden{.hosts = 2, .moving = 40, .blocked = 8};
  EXPECT_NEAR(expected(hidden, "sharded"), 100 - 16 + 20 - 4 + kSharding, kExact);
  EXPECT_TRUE(gives(hidden, {}));
  // Backward hides as much as before.
  EXPECT_NEAR(expected(slow_link, "sharded"), 1000 - 2 + kSharding, kExact);
  // Weights are gathered in their own type.
  EXPECT_NEAR(expected(with(one_host, {{"wire_bytes", 16'020'000}}), "sharded"),
              100 - 16 - 8 + 3 * kHalf + kSharding, kExact);
}

TEST_F(Exchanges, TheRateIsThatOfBatchesAfterBackward) {
  // All four batches would take 16 ms at that rate, of which backward now hides 4.
  const MadeUpJob job{.hosts = 2, .moving = 16, .blocked = 12, .first_batch_slower = 30};
  EXPECT_NEAR(expected(job, "sharded"), 104 - 16 + kSharding, kExact);
}

TEST_F(Exchanges, WholeGradientsAddTheGather) {
  const double whole = 100 - 16 + kHalf + kSharding + kCopy;
  EXPECT_NEAR(expected({.calls_synchronize = true}, "sharded"), whole, kExact);
  EXPECT_NEAR(expected(with(one_host, {{"step_hooks", 1}}), "sharded"), whole, kExact);
  EXPECT_NEAR(expected(with(one_host, {{"sparse", 1}}), "sharded"), whole, kExact);
  EXPECT_NEAR(expected(with(one_host, {{"sharding", "tensors"}}), "sharded"), whole, kExact);
  EXPECT_TRUE(gives({.update = 60, .calls_synchronize = true}, {"repeated_update"},
                    {"would add 7.20 ms of communication, since the loop calls synchronize()"}));

  // One rank would get the only large tensor.
  EXPECT_GT(expected(with(one_host,
                          {{"sharding", "tensors"}, {"rows", {8000, 10'000}}, {"counts", {1, 1}}}),
                     "sharded"),
            100);
}

TEST_F(Exchanges, ShardingIsNotAdvisedWhereItWouldNotPay) {
  EXPECT_TRUE(gives({.update = 4}, {}));
  EXPECT_TRUE(gives({.waiting = 100}, {}));
  EXPECT_TRUE(gives({.other = 45}, {"outside"}));
  // It would gain less than a millisecond.
  EXPECT_TRUE(
      gives({.forward = 0.5, .backward = 1, .update = 1.5, .moving = 0.1, .blocked = 0.1}, {}));
}

TEST_F(Exchanges, HaveNoFigureIfRefusedInUseOrUnknown) {
  EXPECT_EQ(expected(with(slow_link, {{"sharding", ""}}), "sharded"), -1);
  EXPECT_GT(expected(with(slow_link, {{"sharding", ""}}), "power_sgd"), 0);
  EXPECT_EQ(expected({.second_optimizer = {{"sharding", ""}}}, "sharded"), -1);
  EXPECT_EQ(expected(with(slow_link, {{"exchange", "sharded"}}), "sharded"), -1);

  std::vector<MadeUpJob> jobs(5, slow_link);
  jobs[0].on_gpus = true;
  jobs[1].steps = 3;
  jobs[2].second_optimizer = {{"exchange", "sharded"}};
  jobs[3].optimizer = {{"suffix", ""}, {"name", "AdamW"}};  // As in older traces.
  jobs[4].ranks = 4;
  jobs[4].optimizer["members"] = 2;
  for (const char* exchange : {"adasum", "codec", "low rank"})
    jobs.push_back(with(slow_link, {{"exchange", exchange}}));
  for (const MadeUpJob& job : jobs) {
    EXPECT_TRUE(gives(job, {"communication_bound"})) << &job - jobs.data();
    for (const auto& step : report["expected_step_ms"]) EXPECT_EQ(step, nullptr) << text;
  }
}

TEST_F(Exchanges, DoNotIncludePowerSgdForLbfgs) {
  EXPECT_TRUE(gives(with(slow_link, {{"class", "LBFGS"}}), {"communication_bound"}));
  EXPECT_EQ(report["expected_step_ms"]["power_sgd"], nullptr);
}

TEST_F(Exchanges, AreNotAdvisedToAnElasticJob) {
  MadeUpJob job{.hosts = 2, .update = 400, .moving = 966, .blocked = 936};
  job.is_elastic = true;
  EXPECT_TRUE(gives(job, {"communication_bound"}, {"Elastic job", "Compression.fp16"}));
  EXPECT_GT(report["expected_step_ms"]["fp16"], 0);
  EXPECT_EQ(report["expected_step_ms"]["sharded"], nullptr);
  EXPECT_EQ(report["expected_step_ms"]["power_sgd"], nullptr);
}

TEST_F(Exchanges, PowerSgdSavesTheBytesOfLargeMatrices) {
  EXPECT_TRUE(gives(slow_link, {"communication_bound", "compressible_gradients"},
                    {"32.0 MB would become 296 kB", "compression=hvd.Compression.power_sgd(4).",
                     "changes the arithmetic of training", "With fp16 compression instead"}));
  // Backward hides all but the last quarter of the first factors and of the vector.
  const double for_byte = 966 / 32'040'000.0;
  EXPECT_NEAR(expected(slow_link, "power_sgd"),
              64 + (168'000 / 4.0 + 128'000) * for_byte + kLowRank, kExact);
  EXPECT_NEAR(expected(slow_link, "fp16"), 1000 - 483 + kFp16, kExact);

  MadeUpJob job = with(slow_link, {{"wire_bytes", 16'020'000}});
  job.language = "c++";
  EXPECT_TRUE(gives(job, {"communication_bound", "compressible_gradients"},
                    {".compression = halay::Compression::power_sgd(4)"}));
  EXPECT_TRUE(never_says("Fp16"));
  EXPECT_EQ(report["expected_step_ms"]["fp16"], nullptr);
}

TEST_F(Exchanges, PowerSgdIsNotAdvisedWhereItWouldNotPay) {
  const auto changed = [this](auto member, auto value) {
    MadeUpJob job = slow_link;
    job.*member = value;
    return job;
  };
  EXPECT_TRUE(gives(changed(&MadeUpJob::hosts, 1), {"communication_bound"}));
  EXPECT_TRUE(gives(changed(&MadeUpJob::waiting, 4000), {}));
  EXPECT_TRUE(gives(changed(&MadeUpJob::other, 500), {"communication_bound", "outside"}));
  EXPECT_TRUE(
      gives({.hosts = 2, .update = 4, .moving = 70, .blocked = 40}, {"communication_bound"}));
  EXPECT_TRUE(gives({.hosts = 2, .backward = 1000, .moving = 966, .blocked = 100}, {}));

  // Vectors, small matrices, and so few large ones that fp16 does better.
  for (const auto& shapes :
       {nlohmann::json{{"rows", {1'000'000, 10'000}}, {"columns", {1, 1}}},
        {{"rows", {10, 10'000}}, {"columns", {10, 1}}, {"counts", {80'000, 1}}},
        {{"rows", {1000, 5'010'000}}, {"counts", {3, 1}}}}) {
    EXPECT_TRUE(gives(with(slow_link, shapes), {"communication_bound"}, {"Compression.fp16"}));
  }
}

TEST_F(Exchanges, OnlyPowerSgdsGainIsDoubtfulWithoutCores) {
  EXPECT_TRUE(gives({.percent_without_core = 90}, {"core_waits", "repeated_update"}));
  MadeUpJob job = slow_link;
  job.percent_without_core = 50;
  EXPECT_TRUE(gives(job, {"core_waits", "communication_bound", "compressible_gradients"}));
  job.percent_without_core = 90;
  EXPECT_TRUE(gives(job, {"core_waits"}));
}

TEST_F(Exchanges, ExcludeEachOther) {
  EXPECT_TRUE(gives({.hosts = 2, .update = 400, .moving = 966, .blocked = 936},
                    {"communication_bound", "compressible_gradients", "repeated_update"},
                    {"cannot be combined with PowerSGD, which gains more"}));
  // Sharding alone gains about as much.
  EXPECT_TRUE(gives({.ranks = 8, .hosts = 2, .update = 1000, .moving = 966, .blocked = 936},
                    {"communication_bound", "repeated_update"}));
  EXPECT_TRUE(never_says("PowerSGD"));
}

TEST_F(Exchanges, AShardedJobsGatherIsCommunication) {
  MadeUpJob job = with({.hosts = 2,
                        .update = 2,
                        .moving = 483,
                        .blocked = 453,
                        .collective = "reducescatter",
                        .gather = 483},
                       {{"exchange", "sharded"}});
  EXPECT_TRUE(gives(job, {"communication_bound", "compressible_gradients"},
                    {"exchanges 32.0 MB in a step", "gathers 32.0 MB of weights, in 483 ms",
                     "in place of the sharded update"}));
  EXPECT_TRUE(never_says("turn the sharded update off"));
  EXPECT_NEAR(report["step"]["update_ms"], 2, kExact);
  EXPECT_NEAR(report["step"]["communication_ms"], 936, kExact);
  EXPECT_NEAR(report["link"]["bytes_per_second"], 32.04e6 / 0.966, 1);
  EXPECT_NEAR(expected(job, "power_sgd"), expected(slow_link, "power_sgd"), kExact);

  job.collective = "allreduce";
  job.moving = job.blocked = 966;
  EXPECT_TRUE(gives(job, {"communication_bound", "compressible_gradients"},
                    {"turn the sharded update off, which saves about 481 ms"}));
}

TEST_F(Exchanges, TheFiguresLeaveOutTheWarmUpOfPowerSgd) {
  MadeUpJob job = with({.hosts = 2, .steps = 16, .exact_steps = 10}, {{"exchange", "low rank"}});
  EXPECT_TRUE(gives(job, {}, {"PowerSGD's warm-up, which ends with step 11"}));
  EXPECT_NEAR(report["step"]["time_ms"], 100, kExact);

  job.arithmetic = 60;
  EXPECT_TRUE(gives(job, {"communication_bound"},
                    {"counts as communication and takes 60", "may be faster without it"}));
  EXPECT_TRUE(never_says("Compression.fp16"));

  job.steps = 8;
  EXPECT_TRUE(gives(job, {"communication_bound"},
                    {"the trace ends within its warm-up", "Record more steps"}));
  EXPECT_NEAR(report["step"]["time_ms"], 1160, kExact);
}

TEST_F(Exchanges, ALibTorchJobDescribesItsOptimizer) {
  const std::string trace = train_now(2, {"large-model"});
  EXPECT_TRUE(mentions(read_file(trace), {R"("class":"SGD")", R"("sharding":"elements")"}));
  const nlohmann::json steps = report_on({trace})["expected_step_ms"];
  EXPECT_GT(steps.at("sharded"), 0);
  EXPECT_EQ(steps.at("power_sgd"), nullptr);
}

}  // namespace
}  // namespace halay::test
