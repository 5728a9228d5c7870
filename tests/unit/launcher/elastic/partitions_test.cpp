// Hosts of an elastic job that reach halayrun, but not each other.

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/unit/launcher/elastic/model_job.h"

namespace halay::launcher::model {
namespace {

TEST(Partitions, CostTheSmallerSideWhoseSlotsThenPause) {
  ModelJob job(elastic_rules(7, 1, 7), {{"a", 3}, {"b", 2}, {"c", 2}});
  job.cut("a", "b");
  job.run(1s);
  job.cut("a", "c");  // It has yet to reach the limit when the first does.
  job.run(3900ms);
  EXPECT_EQ(job.round, 1);
  job.run(200ms);
  EXPECT_EQ(job.ranks, (Numbers{3, 4, 5, 6}));
  EXPECT_TRUE(test::mentions(job.lines, {"ranks 0-2 (a) were cut off from b for 5 s. Round 2"}));
  job.cuts.clear();
  job.run(4s);
  EXPECT_EQ(job.numbers(), (Numbers{3, 4, 5, 6}));
  job.run(2s);
  EXPECT_EQ(job.sizes, (Numbers{7, 4, 7}));
}

TEST(Partitions, ThatHealInTimeCostNothing) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 1}, {"b", 1}});
  job.cut("a", "b");
  job.run(4900ms);
  job.cuts.clear();
  job.run(10s);
  EXPECT_EQ(job.round, 1);
}

TEST(Partitions, KeepTheStateRatherThanTheLargerSide) {
  for (const int lead : {1, 2}) {
    ModelJob job(elastic_rules(3, 1, 3), {{"a", 2}, {"b", 1}});
    job.cut("a", "b");
    job.workers.at(2).commit.index += lead;
    job.run(5200ms);
    // One commit may be that in which the cut fell.
    EXPECT_EQ(job.ranks, lead == 1 ? (Numbers{0, 1}) : Numbers{2});
  }
}

TEST(Partitions, AreNotBlamedForASilentHost) {
  ModelJob job(elastic_rules(3, 1, 3), {{"a", 1}, {"b", 2}});
  job.cut("a", "b");
  job.run(200ms);
  for (const int number : {1, 2}) job.workers.at(number).is_silent = true;
  job.run(5100ms);
  EXPECT_EQ(job.ranks, Numbers{0});
  EXPECT_TRUE(test::mentions(job.lines, {"ranks 1-2 (b) were silent for 5 s. Round 2"}));
}

TEST(Partitions, ThatFailOpsAtOnceHoldBackTheNextRound) {
  ModelJob job(elastic_rules(3, 1, 3), {{"a", 1}, {"b", 2}});
  job.cut("a", "b");
  job.enlist(0, "no route");
  job.run(4900ms);
  EXPECT_EQ(job.round, 1);
  job.run(200ms);
  EXPECT_EQ(job.sizes, (Numbers{3, 2}));
}

TEST(Partitions, KeepOutOnlyTheNewcomersThatMissAMember) {
  ModelJob job(elastic_rules(2, 2, 9, true), {{"a", 1}, {"b", 1}});
  job.cut("c", "b");
  job.coordinator.set_hosts({{"a", 1}, {"b", 1}, {"c", 4}, {"d", 1}});
  job.run(1s);
  EXPECT_EQ(job.ranks, (Numbers{0, 1, 6}));
  job.run(200s);
  EXPECT_EQ(job.round, 2);
  EXPECT_TRUE(test::mentions(job.lines, {"(c, slot 3) was cut off from b for 5 s", "c is banned"}));
}

TEST(Partitions, KeepTheFoundersOfAJobWithoutRounds) {
  ModelJob job(elastic_rules(1, 1, 4, true), {});
  job.newcomers_are_busy = true;
  job.coordinator.set_hosts({{"a", 1}});
  job.run(100ms);
  job.cut("a", "b");
  job.coordinator.set_hosts({{"a", 1}, {"b", 3}});
  job.run(8s);
  EXPECT_EQ(job.numbers(), Numbers{0});
}

}  // namespace
}  // namespace halay::launcher::model
