// The pauses and bans of slots in an elastic job.

#include <gtest/gtest.h>

#include "tests/support/errors.h"
#include "tests/unit/launcher/elastic/model_job.h"

namespace halay::launcher::model {
namespace {

// The pauses before a host's worker is replaced, if each is killed after it has trained for `life`.
Numbers pauses_in_ms(ModelJob& job, const std::string& host, int kills, Duration life) {
  Numbers pauses;
  for (int turn = 0; turn < kills; ++turn) {
    job.run(life);
    const int victim = job.ranks.back();
    EXPECT_EQ(job.workers.at(victim).slot.host, host);
    job.kill(victim);
    const Duration start = job.now;
    while (job.known.size() < 2 && job.now - start < 70s) job.run(10ms);
    pauses.push_back(static_cast<int>((job.now - start) / 1ms));
  }
  return pauses;
}

TEST(Coordinator, PausesLongerEachTimeAndNeverBansTheOnlyHost) {
  ModelJob job(elastic_rules(2, 1, 2), {{"a", 2}});
  EXPECT_EQ(pauses_in_ms(job, "a", 7, 1s), (Numbers{250, 500, 1000, 2000, 4000, 8000, 16000}));
  EXPECT_EQ(pauses_in_ms(job, "a", 2, 61s), (Numbers{250, 250}));
}

TEST(Coordinator, BansAHostThatKeepsFailing) {
  Rules rules = elastic_rules(2, 1, 2);
  ModelJob for_good(rules, {{"a", 1}, {"b", 1}});
  EXPECT_EQ(pauses_in_ms(for_good, "b", 5, 1s), (Numbers{250, 500, 1000, 2000, 70000}));
  EXPECT_TRUE(test::mentions(for_good.lines, {"b is banned from now on"}));

  rules.cooldown = {10s, 15s};
  ModelJob job(rules, {{"a", 1}, {"b", 1}});
  EXPECT_EQ(pauses_in_ms(job, "b", 5, 1s).back(), 10000);
  EXPECT_EQ(pauses_in_ms(job, "b", 5, 1s).back(), 15000);
}

TEST(Coordinator, KeepsNewWorkersFromAHostThatHasGotSigterm) {
  ModelJob job(elastic_rules(3, 1, 3), {{"a", 2}, {"b", 1}});
  job.coordinator.take_sigterm("a", job.now);
  job.run(59s);
  EXPECT_EQ(job.numbers(), Numbers{2});
  EXPECT_TRUE(
      test::mentions(job.lines, {"ranks 0-1 (a) left on SIGTERM. Round 2 goes on with 1 rank;"}));
  job.run(2s);
  EXPECT_EQ(job.sizes, (Numbers{3, 1, 3}));
}

}  // namespace
}  // namespace halay::launcher::model
