// The report claims nothing that its trace cannot show, and no health for a job that failed.

#include "tests/report/findings.h"

namespace halay::test {
namespace {

using nlohmann::json;

class PartialTraces : public Findings {
 protected:
  testing::AssertionResult leaves_waits_open(const std::string& trace, std::string_view note) {
    if (auto found = finds({trace}, {}, {note, "not hidden unknown", "Overlap unknown"}); !found)
      return found;
    if (report["sees_all_waits"] != false || !mentions(page, {">unknown<"}))
      return testing::AssertionFailure() << report << page;
    return never_says("No findings");
  }

  static auto of_category(const char* category) {
    return [category](const json& event) { return event.value("cat", "") == category; };
  }
};

TEST_F(PartialTraces, OfTorchDistributedSayNothingOnWaitsOrGradients) {
  EXPECT_TRUE(leaves_waits_open(train(2, {"python", "ddp"}), "torch.distributed ran"));
  EXPECT_TRUE(mentions(text, {"waiting for other ranks unknown"}));
  // Rank 0 waits outside the model, which is no reason to blame its data loader.
  EXPECT_TRUE(leaves_waits_open(train(2, {"python", "c10d", "straggler"}), "48 collectives"));
  // DDP waits in backward, so what lies outside is known.
  EXPECT_TRUE(finds({train(2, {"python", "ddp", "slow-data"})}, {"outside"}));
}

TEST_F(PartialTraces, ThatCannotShowTorchDistributedDoNotRuleItOut) {
  const std::string marked = read_file(train(2, {"python", "ddp"}));
  const std::regex marks(R"re("(c10d_ops|language|recorded)")re");
  EXPECT_TRUE(leaves_waits_open(folder.write("t.json", std::regex_replace(marked, marks, "\"x\"")),
                                "another library"));
}

// The second trace has no counts of its events.
TEST_F(PartialTraces, WithoutWaitsDoNotSayThatNobodyWaited) {
  for (const std::string& trace : {train(2, {"python"}), unpack("22b9d75.straggler.json.gz")}) {
    EXPECT_TRUE(leaves_waits_open(without(trace, of_category("blocked")), "cannot tell how long"));
    EXPECT_TRUE(mentions(text, {"waiting for other ranks unknown"}));
    const auto is_short = [](const json& event) { return event.value("dur", 1e9) < 1000; };
    EXPECT_TRUE(leaves_waits_open(without(trace, is_short), "filtered out"));
    const auto of_rank_0 = [](const json& event) { return event["pid"] == 1; };
    EXPECT_TRUE(leaves_waits_open(without(trace, of_rank_0), "only 1 of the 2 ranks"));
  }
}

TEST_F(PartialTraces, WithoutTensorsDoNotSayThatRanksTrainAlone) {
  const auto of_gradients = [](const json& event) {
    const std::string name = event["name"];
    return name.starts_with("grad.") || name.starts_with("optimizer.");
  };
  for (const std::string& trace : {train(2, {"python"}), unpack("22b9d75.json.gz")}) {
    EXPECT_TRUE(finds({without(trace, of_category("tensor"))}, {}, {"filtered out", "tensors"}));
    EXPECT_TRUE(never_says("No findings"));
    EXPECT_TRUE(finds({without(trace, of_gradients)}, {}, {"filtered out"}));
    EXPECT_TRUE(finds({without(trace, of_category("batch"))}, {}, {"Fused batches unknown"}));
    EXPECT_TRUE(never_says("no data moves"));
  }
}

TEST_F(PartialTraces, WithoutSomeStepsShowNoPause) {
  const auto is_hidden = [](const json& event) {
    return event["name"] == "STEP" && event["args"]["step"] > 9 && event["args"]["step"] < 15;
  };
  EXPECT_TRUE(finds({without(train(2, {"python"}), is_hidden)}, {}, {"it lacks stages"}));
}

TEST_F(Findings, SayThatAJobFailed) {
  EXPECT_TRUE(finds({train(2, {"python", "raises"})}, {"failed"}, {"ended rank 1", "5 steps"}));
  EXPECT_TRUE(mentions(page, {"The job failed"}));
  EXPECT_TRUE(never_says("No findings"));

  // Rank 1 has left the job because of its error, so this is no early stop.
  const std::string failed = train(2, {"python", "raises", "shuts-down"});
  EXPECT_TRUE(finds({failed}, {"failed"}, {"exited with status 1", "on rank 0 in step 6"}));
  EXPECT_TRUE(finds({failed, train(2, {"python"})}, {"failed"}, {"The job of "}));
}

TEST_F(Findings, HaveFiguresForAJobThatEndsAfterOneStepOfSeveralPasses) {
  const std::string whole = read_file(train(2, {"python", "accumulation"}));
  json events = json::array();
  std::set<int> ended;
  for (const json& event : json::parse(whole)) {
    if (ended.contains(event["pid"])) continue;
    events.push_back(event);
    if (event["name"] == "STEP") ended.insert(event["pid"].get<int>());
  }
  const json first = report_on({folder.write("t.json", events.dump())});
  EXPECT_EQ(first["basis"], "whole");
  EXPECT_GT(first["step"]["backward_ms"], 60);
}

TEST_F(Findings, SayThatAJobWasCutOff) {
  const std::string trace = train(2, {"python"}), whole = read_file(trace);
  const auto is_end = [](const json& event) { return event["name"] == "TIMELINE_END"; };
  for (const std::string& cut :
       {without(trace, is_end), folder.write("cut.json", whole.substr(0, whole.size() / 2))}) {
    EXPECT_TRUE(finds({cut}, {"unfinished"}, {"was killed", "ranks 0-1 break off"}));
    EXPECT_EQ(report["filtered"], json::array());
    EXPECT_TRUE(never_says("No findings"));
  }
}

}  // namespace
}  // namespace halay::test
