// What an elastic job waits for, and for how long.

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/unit/launcher/elastic/model_job.h"

namespace halay::launcher::model {
namespace {

TEST(Coordinator, WaitsBelowTheMinimumAndSaysForWhat) {
  Rules rules = elastic_rules(3, 3, 3, true);
  rules.timeout = 4s;
  ModelJob job(rules, {{"a", 2}, {"b", 1}});
  job.coordinator.set_hosts({{"a", 2}});
  job.run(3s);
  EXPECT_EQ(job.lines,
            "rank 2 (b) left, being no longer listed. Waiting up to 4 s for 1 more rank, since "
            "--min-np is 3.\n");
  job.coordinator.set_hosts({{"a", 2}, {"c", 1}});
  job.run(3s);
  EXPECT_EQ(job.sizes, (Numbers{3, 3}));
  job.coordinator.set_hosts({{"a", 2}});
  job.run(3s);
  EXPECT_EQ(job.verdict(), "");
  job.run(2s);
  EXPECT_TRUE(
      test::mentions(job.verdict(), {"1: giving up after waiting 4 s (--elastic-timeout)"}));
  EXPECT_TRUE(job.coordinator.is_done());
}

TEST(Coordinator, NamesANewcomerThatComesTooLate) {
  Rules rules = elastic_rules(2, 2, 2);
  rules.timeout = 4s;
  ModelJob job(rules, {{"a", 2}});
  job.newcomers_are_busy = true;
  job.kill(1);
  job.run(5s);
  EXPECT_TRUE(test::mentions(job.verdict(), {"Still starting: a new worker (a, slot 1).",
                                             "The first failure: rank 1 (a)"}));
}

TEST(Coordinator, NamesAndThenReplacesANewcomerThatHangs) {
  Rules rules = elastic_rules(2, 1, 2, true);
  rules.timeout = 100s;
  ModelJob job(rules, {});
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 2}});
  job.run(20500ms);  // A newcomer gets the time that the first workers have taken, too.
  for (const int number : {0, 1}) job.workers.at(number).is_busy = false;
  job.run(100ms);
  job.kill(1);
  job.run(80s);
  EXPECT_FALSE(test::mentions(job.lines, {"has yet to"}));
  job.run(40s);
  EXPECT_TRUE(test::mentions(job.lines, {"(a, slot 1) has yet to call init(), 80 s after its"}));
  EXPECT_EQ(job.numbers(), (Numbers{0, 2}));
  job.newcomers_are_busy = false;
  job.run(2s);
  EXPECT_TRUE(test::mentions(job.lines, {"(a, slot 1) did not call init() within 120 s"}));
  EXPECT_EQ(job.ranks, (Numbers{0, 3}));
}

TEST(Coordinator, EvictsAStoppedRankAndASilentOne) {
  for (const bool is_stopped : {true, false}) {
    ModelJob job(elastic_rules(3, 2, 3), {{"a", 3}});
    (is_stopped ? job.workers.at(1).is_stopped : job.workers.at(1).is_silent) = true;
    job.run(4900ms);
    EXPECT_EQ(job.round, 1);
    job.run(200ms);
    EXPECT_EQ(job.numbers(), (Numbers{0, 2}));
    EXPECT_TRUE(test::mentions(job.lines, {"for 5 s. Round 2 goes on with 2 ranks; 5.02 s lost."}));
  }
}

TEST(Coordinator, NamesAndThenEvictsAMemberThatNeverEnlists) {
  Rules rules = elastic_rules(3, 1, 3);
  rules.timeout = 100s;
  ModelJob job(rules, {{"a", 3}});
  job.workers.at(1).is_busy = true;
  job.kill(2);
  job.run(59s);
  EXPECT_EQ(job.lines, "");
  job.run(40s);
  EXPECT_TRUE(test::mentions(job.lines, {"has waited 60 s for rank 1 (a)"}));
  EXPECT_EQ(job.round, 1);
  job.run(1100ms);
  EXPECT_EQ(job.ranks, (Numbers{0, 3}));
}

TEST(Coordinator, DoesNotWaitForASlotThatCannotCome) {
  ModelJob job(elastic_rules(1, 1, 1), {{"a", 1}});
  job.report(0, {"leaving"});
  job.run(100ms);
  EXPECT_EQ(job.verdict(), "143: rank 0 (a) has got SIGTERM, and no other slot can take over.");
}

}  // namespace
}  // namespace halay::launcher::model
