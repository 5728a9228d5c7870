// The worker's side of an elastic job.

#include <algorithm>
#include <fstream>
#include <iostream>
#include <sstream>

#include "support/environment.h"
#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/elastic/usage.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

Words elastic_workers(int ranks, int least, const Words& arguments) {
  Words words = halayrun_with({"-np", std::to_string(ranks), "--min-np", std::to_string(least)});
  words.insert(words.end(), {"--no-tag-output", HALAY_ELASTIC_WORKER, "--folder", "."});
  words.insert(words.end(), arguments.begin(), arguments.end());
  return words;
}

TEST(Rounds, AreOneInAFixedJob) {
  Job job(on_ranks(3, {HALAY_ELASTIC_WORKER, "--folder", ".", "--join"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("resume 1 "), 3);
  EXPECT_TRUE(has_trained_exactly(job.folder().path()));

  // The check can fail: here a step has a sample more.
  std::ofstream(job.folder().path() + "/worker-9.log") << "step 1 2 1 0 0 7\n";
  EXPECT_FALSE(has_trained_exactly(job.folder().path()));
}

TEST(Rounds, DoNotRecoverInAFixedJob) {
  Job job(on_ranks(2, {HALAY_ELASTIC_WORKER, "--fault", "1:step:3:abort"}));
  EXPECT_EQ(job.status(), 1);
  EXPECT_EQ(job.count("failure 1"), 0);
}

// The run with a thousand rounds is HALAY_TEST_ROUNDS=1000.
void expect_nothing_kept(const Words& wrapper) {
  const std::string given = variable("HALAY_TEST_ROUNDS");
  const int rounds = given.empty() ? 24 : std::stoi(given);
  Words command = elastic_workers(3, 3, {"--rounds", std::to_string(rounds), "--set", "--shared"});
  command.insert(command.end(), {"--weights", "4096"});
  command.insert(std::ranges::find(command, HALAY_ELASTIC_WORKER), wrapper.begin(), wrapper.end());
  Job job(command, {}, std::chrono::seconds(60 + rounds));
  ASSERT_TRUE(succeeds(job, {"the process set has been removed"}));
  EXPECT_TRUE(has_trained_exactly(job.folder().path()));

  const std::string log = read_file(job.folder() / "worker-0.log");
  const auto usage_in = [&](int round) {
    const std::string label = concat("usage ", round, " heap ");
    const std::size_t at = log.find(label) + label.size();
    std::cout << label << log.substr(at, log.find('\n', at) + 1 - at);
    std::istringstream words(log.substr(at));
    std::int64_t heap = 0;
    Usage usage;
    std::string unit;
    words >> heap >> usage.memory_kib >> unit >> usage.descriptors >> unit >> usage.threads >>
        unit >> usage.mappings >> unit >> usage.shared_files;
    return std::pair(heap, usage);
  };
  const auto [early_heap, early] = usage_in(rounds / 2);
  const auto [late_heap, late] = usage_in(rounds);
  // Each round leaves a Runtime, which programs may still refer to.
  EXPECT_LE(late_heap, early_heap + 32 * rounds + 16 * 1024);
  EXPECT_EQ(late.descriptors, early.descriptors);
  EXPECT_LE(late.threads, early.threads + 1);  // One that has been joined may still be listed.
  EXPECT_LE(late.mappings, early.mappings + 8);
  EXPECT_EQ(late.shared_files, early.shared_files);
}

TEST(Rounds, KeepNothingOnOneHost) {
  expect_nothing_kept({});
}

TEST(Rounds, KeepNothingOverUcx) {
  if (!HALAY_WITH_UCX) GTEST_SKIP() << "needs UCX";
  // The ranks of the first host are not adjacent.
  expect_nothing_kept({"sh", "-c", R"(HALAY_HOST_ID=host$((HALAYRUN_WORKER % 2)) exec "$0" "$@")"});
}

TEST(Rounds, RefuseOpsOnStandbyAndGoOnAlone) {
  Job job(elastic_workers(
      2, 1, {"--early-op", "--until", "end", "--step-ms", "1", "--fault", "0:step:3:kill"}));
  job.await("resume 2 0 1 1 ");  // Rank 0 of 1, still in slot 1.
  job.await("early op of rank 1 of 2 refused: this worker has started while the others train");
  job.await("resume 3 1 2 0 ");
  job.folder().write("end", "");
  EXPECT_TRUE(succeeds(job));
  EXPECT_TRUE(has_trained_exactly(job.folder().path()));
}

TEST(Rounds, ChangeOnlyOnceNoRankIsInAJoin) {
  // Each epoch is one step, so the first vote after the signal is one that only rank 0 casts.
  Job job(elastic_workers(
      3, 2, {"--join", "--samples", "4", "--epochs", "9", "--fault", "0:step:3:term"}));
  ASSERT_TRUE(succeeds(job, {"dismissed", "resume 2 0 2 1 4 "}));
  EXPECT_EQ(job.count("failure"), 0) << job.output();
  EXPECT_EQ(job.count("halay: "), 0) << job.output();
  EXPECT_TRUE(has_trained_exactly(job.folder().path()));
}

}  // namespace
}  // namespace halay::test
