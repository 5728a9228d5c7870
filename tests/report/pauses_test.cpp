// Time that is lost in a few steps is a pause, and stays out of the figures of the others.

#include "tests/report/findings.h"
#include "timeline/record/recorder.h"

namespace halay::test {
namespace {

using nlohmann::json;

TEST_F(Findings, TellOneCheckpointFromASlowRank) {
  const std::string trace = train(2, {"python", "checkpoint"});
  EXPECT_TRUE(finds({trace}, {"pause"},
                    {"pauses once, in step 16", "rank 0 pauses for 1.0", "after step 15"}));
  EXPECT_TRUE(mentions(page, {"pauses once, in step 16"}));
  EXPECT_EQ(report["straggler"], nullptr);
  ASSERT_EQ(report["pauses"].size(), 1);
  EXPECT_EQ(report["pauses"][0]["steps"], json{16});
  EXPECT_EQ(report["pauses"][0]["ranks"], json{0});
  EXPECT_EQ(report["pauses"][0]["place"], "between_steps");
  for (const json& rank : report["by_rank"]) {
    EXPECT_NEAR(rank["step"]["forward_ms"], 11, 1);
    EXPECT_LT(rank["step"]["waiting_ms"], 2);
  }
  for (const json& tensor : report["tensors"]) EXPECT_LT(tensor["waiting_ms"], 2);
  for (const json& event : json::parse(read_file(trace))) {
    if (event["name"] != "FORWARD") continue;
    EXPECT_LT(event["dur"], 100'000);
  }
}

TEST_F(Findings, SayWhereAndHowOftenAJobPauses) {
  EXPECT_TRUE(
      finds({train(2, {"python", "evaluations"})}, {"pause"},
            {"steps 7, 13 and 19, so every 6 steps, ranks 0-1 pause", "before the forward"}));
  EXPECT_TRUE(finds({train(2, {"python", "evaluation-with-autograd"})}, {"pause"},
                    {"ranks 0-1 pause", "after step 15 and before the next forward"}));
  EXPECT_TRUE(finds({train(2, {"python", "hiccup"})}, {"pause"},
                    {"In step 9, rank 1 pauses", "first layer and backward"}));
  EXPECT_NEAR(report["step"]["forward_ms"], 11, 1);
  EXPECT_TRUE(
      finds({train(2, {"python", "ddp", "checkpoint"})}, {"pause"}, {"In step 16, rank 0 pauses"}));
}

TEST_F(Findings, SeeBothAPauseAndASlowRank) {
  EXPECT_TRUE(finds({train(2, {"python", "saves", "straggler"})}, {"pause", "straggler"},
                    {"rank 1 pauses", "in the span \"save <model>\"", "most in backward"}));
  EXPECT_EQ(report["pauses"][0]["span"], "save <model>");
  EXPECT_TRUE(mentions(page, {"save &#60;model&#62;"}));
}

TEST_F(Findings, DoNotTakeTheUpdateAfterAnAccumulationForAPause) {
  EXPECT_TRUE(finds({train(2, {"python", "ddp", "accumulation"})}, {}));
  EXPECT_EQ(report["pauses"].size(), 0);
  EXPECT_GT(report["step"]["other_ms"], 5);
}

TEST_F(Findings, LeaveOutALongWarmUp) {
  EXPECT_TRUE(finds({train(2, {"python", "compiles"})}, {}, {"steps 2 and 3", "of warm-up"}));
  EXPECT_NEAR(report["step"]["forward_ms"], 11, 1);
}

// One rank's step, in milliseconds.
struct StepPlan {
  int other = 1, forward = 10, backward = 20, transfer = 1, update = 1;
};

class MadeUpPauses : public Findings {
 protected:
  // Two ranks that meet after each backward. `change` gets a step's number and a rank.
  std::string make(int steps, const std::function<void(int, int, StepPlan&)>& change) {
    using namespace std::chrono_literals;
    const timeline::Time origin = timeline::Time::clock::now() + 1h;
    std::array<timeline::Recorder, 2> ranks{timeline::Recorder(0), timeline::Recorder(1)};
    std::array<timeline::Time, 2> now{origin, origin};
    const auto pass = [&](int rank, const char* stage, int length) {
      const timeline::Time begin = std::exchange(now[rank], now[rank] + length * 1ms);
      if (has_steps) ranks[rank].stage({stage, begin, now[rank]}, {});
    };
    for (int rank = 0; rank < 2; ++rank) {
      ranks[rank].start(
          origin, SIZE_MAX / 2,
          timeline::Args().add("ranks", 2).add("from_init", 1).add("sees_autograd", 1));
      if (on_gpus) ranks[rank].device_work({"work", origin, origin}, 0, rank, std::to_string(rank));
    }
    for (int step = 1; step <= steps; ++step) {
      const std::array begins = now;
      std::array<StepPlan, 2> plans;
      for (int rank = 0; rank < 2; ++rank) {
        change(step, rank, plans[rank]);
        pass(rank, "OTHER", plans[rank].other);
        pass(rank, "FORWARD", plans[rank].forward);
        pass(rank, "BACKWARD", plans[rank].backward);
      }
      const int last = now[1] > now[0] ? 1 : 0;
      const timeline::Time met = now[last], done = met + plans[0].transfer * 1ms;
      for (int rank = 0; rank < 2; ++rank) {
        timeline::Args op;
        op.add("tensor", "optimizer.gradients.0").add("batch", step).add("last_rank", last);
        ranks[rank].span("tensor", {"optimizer.gradients.0", now[rank], done}, op);
        ranks[rank].wait({"BLOCKED", now[rank], done}, op.add("waiting_us", met - now[rank]));
        pass(rank, "SYNCHRONIZE", static_cast<int>((done - now[rank]) / 1ms));
        pass(rank, "UPDATE", plans[rank].update);
        if (has_steps) ranks[rank].stage({"STEP", begins[rank], now[rank]}, {});
      }
    }
    for (timeline::Recorder& rank : ranks) rank.stop("shutdown");
    return folder.write(std::to_string(++files_) + ".json",
                        '[' + (ranks[0].take() + ranks[1].take()).substr(1) + ']');
  }

  // In every `period`th step, rank 1 takes `length` more for `part`.
  std::string make(int steps, int period, int StepPlan::* part, int length) {
    return make(steps, [&](int step, int rank, StepPlan& plan) {
      if (step % period == 0 && (rank == 1 || part == &StepPlan::transfer)) plan.*part += length;
    });
  }

  bool has_steps = true, on_gpus = false;

 private:
  int files_ = 0;
};

TEST_F(MadeUpPauses, InARowAreASlowStretch) {
  for (const int last : {60, 55}) {
    const std::string trace = make(60, [&](int step, int rank, StepPlan& plan) {
      if (rank == 1 && step >= 47 && step <= last) plan.other += 60 + step % 3 * 10;
    });
    EXPECT_TRUE(finds({trace}, {"slow_stretch"}, {"from step 47 on", "rank 1 takes"}));
  }
}

TEST_F(MadeUpPauses, AreFoundInEachStage) {
  for (const auto& [part, place] : {std::pair{&StepPlan::other, "between_steps"},
                                    {&StepPlan::forward, "forward"},
                                    {&StepPlan::backward, "backward"},
                                    {&StepPlan::transfer, "communication"},
                                    {&StepPlan::update, "update"}}) {
    EXPECT_TRUE(finds({make(30, 20, part, 2000)}, {"pause"}, {"once, in step 20, for 2 s"}));
    const json ranks = part == &StepPlan::transfer ? json::array() : json{1};
    EXPECT_EQ(report["pauses"], json::array({{{"steps", {20}},
                                              {"count", 1},
                                              {"time_ms", 2000},
                                              {"ranks", ranks},
                                              {"place", place},
                                              {"span", nullptr},
                                              {"warm_up", false}}}));
    EXPECT_EQ(report["step"]["time_ms"], 33) << place;
    EXPECT_EQ(report["step"]["waiting_ms"], 0) << place;
  }
}

TEST_F(MadeUpPauses, MayBeManyAndOfSeveralKinds) {
  const std::string trace = make(400, [](int step, int rank, StepPlan& plan) {
    if (step % 10 == 0) plan.other += 200;
    if (step == 205 && rank == 0) plan.update += 5000;
  });
  EXPECT_TRUE(finds({trace}, {"pause"},
                    {"pauses 41 times, for 13 s", "and 35 more, so every 10 steps, ranks 0-1",
                     "In step 205, rank 0 pauses for 5 s"}));
  EXPECT_EQ(report["step"]["time_ms"], 33);
}

TEST_F(MadeUpPauses, AreNotWhatBelongsToTheLoop) {
  EXPECT_TRUE(finds({make(30, 2, &StepPlan::other, 100)}, {"straggler", "outside"}));
  // Long batches, the ends of accumulations, and a host that catches up with its GPU.
  for (const auto part : {&StepPlan::backward, &StepPlan::transfer})
    EXPECT_EQ(report_on({make(40, 8, part, 100)})["pauses"].size(), 0);
  on_gpus = true;
  EXPECT_EQ(report_on({make(40, 8, &StepPlan::other, 200)})["pauses"].size(), 0);
  EXPECT_EQ(report_on({make(40, 8, &StepPlan::other, 2000)})["pauses"].size(), 1);
}

TEST_F(MadeUpPauses, ThatCostLittleOrComeFirstAreNoFinding) {
  EXPECT_TRUE(
      finds({make(300, 200, &StepPlan::other, 500)}, {}, {"leave out step 200, with 500 ms"}));
  const auto slow_in = [](int number) {
    return [=](int step, int rank, StepPlan& plan) {
      if (step == number && rank == 0) plan.other += 5000;
    };
  };
  EXPECT_TRUE(finds({make(30, slow_in(1))}, {}));
  EXPECT_EQ(report["pauses"].size(), 0);
  EXPECT_TRUE(finds({make(30, slow_in(2))}, {"pause"}, {"after step 1 "}));
}

TEST_F(MadeUpPauses, CountInTheSpeedUpOfAWholeRun) {
  const json comparison = report_on(
      {make(31, 20, &StepPlan::other, 0), make(31, 20, &StepPlan::other, 990)})["comparison"];
  EXPECT_DOUBLE_EQ(comparison["step_efficiency"], 1);
  EXPECT_DOUBLE_EQ(comparison["speed_up"], 0.5);
}

TEST_F(MadeUpPauses, ShowWithoutSteps) {
  has_steps = false;
  const std::string trace = make(30, [](int step, int rank, StepPlan& plan) {
    if (rank == 1) plan.other += step == 20 ? 2000 : 1;
  });
  EXPECT_TRUE(finds({trace}, {"pause"}, {"pauses once, for 2 s", "for rank 1 in one op"}));
}

}  // namespace
}  // namespace halay::test
