// The worker's side of an elastic job.

#include <fstream>

#include "tests/elastic/history.h"
#include "tests/jobs/job.h"

namespace halay::test {
namespace {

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

}  // namespace
}  // namespace halay::test
