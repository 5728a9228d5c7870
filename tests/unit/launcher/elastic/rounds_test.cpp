// Who is in each round of an elastic job, and in which order.

#include <gtest/gtest.h>

#include <random>

#include "tests/support/errors.h"
#include "tests/unit/launcher/elastic/model_job.h"

namespace halay::launcher::model {
namespace {

TEST(Coordinator, GoesOnAtOnceWithoutAKilledRankAndFillsItsSlot) {
  ModelJob job(elastic_rules(3, 2, 3), {{"a", 3}});
  job.kill(0);
  EXPECT_TRUE(
      test::mentions(job.workers.at(1).assignment->failure, {"rank 0 (a) was ended by signal 9"}));
  job.run(30ms);
  EXPECT_EQ(job.ranks, (Numbers{1, 2}));
  EXPECT_TRUE(test::mentions(job.lines, {"causes. Round 2 goes on with 2 ranks; 0.03 s lost.\n"}));
  job.run(1s);
  EXPECT_EQ(job.ranks, (Numbers{1, 2, 3}));
  EXPECT_EQ(job.workers.at(3).slot.index, 0);
  EXPECT_TRUE(test::mentions(job.lines, {"\nrank 2 (a) joined. Round 3 goes on with 3 ranks"}));
  job.finishes = true;
  job.run(100ms);
  EXPECT_TRUE(job.coordinator.is_done());
  EXPECT_EQ(job.verdict(), "");
}

TEST(Coordinator, MakesTheHolderOfTheNewestCommitRankZero) {
  ModelJob job(elastic_rules(4, 2, 4), {{"a", 4}});
  ++job.workers.at(2).commit.index;
  job.kill(1);
  job.run(30ms);
  EXPECT_EQ(job.ranks, (Numbers{2, 0, 3}));
}

TEST(Coordinator, LetsTheOthersTrainWhileANewcomerStarts) {
  ModelJob job(elastic_rules(2, 2, 4, true), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}, {"b", 2}});
  job.run(1s);
  job.workers.at(2).is_busy = false;
  job.run(9s);
  EXPECT_EQ(job.round, 1) << "it waits for its partner";
  job.run(2s);
  EXPECT_EQ(job.ranks, (Numbers{0, 1, 2}));
}

TEST(Coordinator, FollowsTheHostsUpToTheResetLimit) {
  for (const int limit : {1, 2}) {
    Rules rules = elastic_rules(2, 2, 4, true);
    rules.reset_limit = limit;
    ModelJob job(rules, {{"a", 2}});
    job.coordinator.set_hosts({{"a", 2}, {"b", 2}});
    job.run(100ms);
    job.coordinator.set_hosts({{"b", 2}});
    job.run(100ms);
    if (limit == 1) {
      EXPECT_EQ(job.verdict(), "1: the job would need more than 1 reset (--reset-limit).");
      continue;
    }
    EXPECT_EQ(job.sizes, (Numbers{2, 4, 2}));
    EXPECT_EQ(job.numbers(), (Numbers{2, 3}));
    EXPECT_TRUE(test::mentions(job.lines, {"ranks 0-1 (a) left, being no longer listed. Round 3"}));
  }
}

TEST(Coordinator, KeepsALeaverUntilAnotherHoldsTheState) {
  for (const int size : {1, 2}) {
    ModelJob job(elastic_rules(size, size, size, true), {{"a", size}});
    job.coordinator.set_hosts({{"b", size}});
    job.run(300ms);
    EXPECT_EQ(job.sizes, (Numbers{size, 2, size}));
    for (const auto& [number, worker] : job.workers) EXPECT_EQ(worker.slot.host, "b");
  }
}

TEST(Coordinator, NeverLetsANewcomerLead) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.kill(0);
  job.workers.at(1).is_busy = true;
  job.run(1s);
  job.enlist(1, "a failure");
  ASSERT_EQ(job.ranks, (Numbers{1, 2}));
  job.kill(1);
  job.run(100ms);
  EXPECT_TRUE(test::mentions(job.verdict(), {"137: no rank that holds the state is left"}));
}

TEST(Coordinator, SurvivesTheLossOfRankZeroInInit) {
  ModelJob job(elastic_rules(3, 2, 3, true), {});
  job.coordinator.set_hosts({{"a", 3}});
  job.run(10ms);
  ASSERT_EQ(job.round, 1);
  job.kill(0);
  for (const int number : {1, 2}) {
    job.workers.at(number).round = 1;
    job.enlist(number, "a failure");
  }
  EXPECT_EQ(job.ranks, (Numbers{1, 2}));
}

TEST(Coordinator, TakesNoStateFromAProgramThatItsScriptHasStartedAgain) {
  ModelJob job(elastic_rules(2, 2, 2), {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(1s);
  job.report(0, {"init"});
  EXPECT_TRUE(test::mentions(job.verdict(), {"no rank that holds the state is left"}));

  ModelJob alone(elastic_rules(1, 1, 1), {{"a", 1}});
  alone.report(0, {"init"});
  alone.run(100ms);
  EXPECT_TRUE(test::mentions(alone.verdict(), {"rank 0 (a) started its program again"}));
}

TEST(Coordinator, KeepsItsRulesUnderRandomFaults) {
  int successes = 0, rounds = 0;
  for (unsigned seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](std::size_t count) { return static_cast<int>(random() % count); };
    Rules rules = elastic_rules(3, 1 + draw(3), 3 + draw(5), true);
    rules.silence_timeout = 300ms;
    rules.timeout = 20s;
    rules.start_timeout = 200ms;
    rules.cooldown = {100ms, 300ms};
    const std::vector<Host> all{{"a", 3}, {"b", 2}, {"c", 2}};
    ModelJob job(rules, all);
    for (int turn = 0; turn < 2000 && job.verdict().empty(); ++turn) {
      // The workers move in any order, so that faults fall into every stage of a recovery.
      const Numbers numbers = job.numbers();
      const int number = numbers[draw(numbers.size())];
      const int fault = draw(600);
      if (fault == 0) job.kill(number);
      if (fault == 1) job.fail(number, 3);
      if (fault == 2) job.workers.at(number).is_stopped = true;
      if (fault == 3) job.workers.at(number).is_silent = true;
      if (fault == 4 && job.workers.at(number).round > 0) job.report(number, {"leaving"});
      if (fault == 5) job.coordinator.take_sigterm(all[draw(3)].name, job.now);
      if (fault == 6) job.coordinator.set_hosts({all[draw(2)], {"c", 1 + draw(3)}});
      if (fault == 7 && job.workers.at(number).state == ModelWorker::State::Training)
        job.enlist(number, "a connection has broken");
      if (fault > 7 && fault < 500) job.move(number);
      if (fault >= 500) job.run(10ms);
      ASSERT_LE(job.known.size(), 8);
    }
    job.coordinator.set_hosts(all);
    job.run(2s);
    if (job.verdict().empty()) {
      ++successes;
      EXPECT_EQ(job.sizes.back(), rules.max_np) << job.lines;
    }
    job.finishes = true;
    job.run(1s);
    EXPECT_TRUE(job.coordinator.is_done()) << job.lines;
    EXPECT_TRUE(job.known.empty());
    rounds += job.round;
  }
  EXPECT_GT(successes, 100);
  EXPECT_GT(rounds, 2000);
}

}  // namespace
}  // namespace halay::launcher::model
