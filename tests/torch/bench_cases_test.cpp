// The benchmark's checks can fail.

#include <gtest/gtest.h>
#include <halay/runtime.h>

#include "benchmarks/cases.h"

namespace halay::test {
namespace {

TEST(BenchCases, NoticeACollectiveThatDidNotRun) {
  if (size() == 1) GTEST_SKIP() << "alone, doing nothing is right";
  using enum Collective;
  for (const Collective collective : bench::sweepable_collectives()) {
    if (collective == Barrier) continue;
    bool is_changed = collective != Broadcast || rank() != 0;
    if (collective == Reduce || collective == Gather) is_changed = rank() == 0;
    if (collective == Send) is_changed = rank() == size() - 1;
    for (const DataType dtype : bench::sweepable_dtypes()) {
      const bench::Case c = bench::make_case(collective, dtype, 4096);
      c.reset();
      c.with_halay();
      EXPECT_NO_THROW(c.check());
      c.reset();
      if (!is_changed) continue;
      EXPECT_THROW(c.check(), std::runtime_error) << name_of(collective) << ' ' << name_of(dtype);
    }
  }
}

}  // namespace
}  // namespace halay::test
