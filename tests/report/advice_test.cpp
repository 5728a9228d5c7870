// The report speaks of a job as its program does.

#include "tests/report/findings.h"

namespace halay::test {
namespace {

TEST_F(Findings, AdviseInTheJobsLanguage) {
  const auto is_python = [this] {
    return report["language"] == "python" && never_says("halay::") && never_says("torch::");
  };
  EXPECT_TRUE(finds({train(2, {"python", "plain-optimizer"})}, {"no_gradients"},
                    {"hvd.DistributedOptimizer"}));
  EXPECT_TRUE(is_python()) << text;
  EXPECT_TRUE(
      finds({train(2, {"python", "ddp", "slow-data"})}, {"outside"}, {"hvd.Span", "num_workers"}));
  EXPECT_TRUE(is_python()) << text;
  EXPECT_TRUE(finds({train(2, {"python", "stops-early"})}, {"failed", "stopped_early"},
                    {"rank 1 in step 6", "hvd.join()", "any(hvd.allgather_object(stop))"}));
  EXPECT_TRUE(is_python()) << text;

  EXPECT_TRUE(finds({train(2, {"stops-early"})}, {"failed", "stopped_early"},
                    {"halay::join()", "share that decision", "halay::allreduce("}));
  EXPECT_EQ(report["language"], "c++");
  EXPECT_TRUE(never_says("hvd."));

  // This trace does not tell its language.
  EXPECT_TRUE(finds({unpack("22b9d75.plain-optimizer.json.gz")}, {"no_gradients"},
                    {"halay::DistributedOptimizer (in Python: hvd.DistributedOptimizer)"}));
}

TEST_F(Findings, GiveALineThatSharesAnEarlyStop) {
  const std::string fix = report_on({train(2, {"stops-early"})})["findings"].back()["fix"];
  const std::string line = fix.substr(fix.find("stop = "));
  EXPECT_TRUE(mentions(read_file(HALAY_SOURCE_DIR "/tests/report/trainer.cpp"), {line}));
  const nlohmann::json live =
      report_on({train_now(2, {"stops-early", "shares-stop", "two-optimizers"})});
  EXPECT_EQ(live["steps"], 4);
  EXPECT_TRUE(mentions(live["tensors"].dump(), {R"("optimizer":"SGD")", R"("optimizer":"Adam")"}));
}

TEST_F(Findings, NameEachOptimizer) {
  EXPECT_TRUE(finds({train(2, {"python", "two-models"})}, {},
                    {R"("grad.layer.weight" (SGD))", R"("grad.layer.weight" (Adam))"}));
  EXPECT_TRUE(mentions(page, {"grad.layer.weight (Adam)"}));
  EXPECT_FALSE(mentions(text + page, {"#2"}));
  EXPECT_TRUE(mentions(report["tensors"].dump(), {R"("grad.layer.weight#2","optimizer":"Adam")"}));

  EXPECT_TRUE(
      finds({train(2, {"python", "two-models", "named"})}, {}, {"(<critic>)", "(generator)"}));
  EXPECT_TRUE(mentions(page, {"(&#60;critic&#62;)"}));

  const std::string trace = train(2, {"two-optimizers"});
  EXPECT_TRUE(finds({trace}, {}, {"(Adam)", "(SGD)"}));
  const auto is_name = [](const nlohmann::json& event) { return event["name"] == "OPTIMIZER"; };
  EXPECT_TRUE(finds({without(trace, is_name)}, {}, {"(2nd optimizer)"}));
}

}  // namespace
}  // namespace halay::test
