#include "tests/support/ranks.h"

#include <gtest/gtest.h>
#include <halay/runtime.h>

#include <cstdlib>
#include <iostream>

#include "runtime/core/launch_environment.h"
#include "tests/support/gpu.h"

namespace halay::test {
namespace {

constexpr int kSkipped = 77;

// A rank that has failed ends the job at once, since the others may be waiting for it.
struct RankReporter : testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::cerr << "rank " << launched_rank().value_or(0) << ": " << result << '\n';
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    if (!test.result()->Failed()) return;
    std::cerr << "FAILED: " << test.test_suite_name() << '.' << test.name() << '\n';
    std::_Exit(1);
  }
};

}  // namespace

std::string backend_under_test() {
  const char* name = std::getenv("HALAY_TEST_BACKEND");
  return name == nullptr ? "shm" : name;
}

std::string pretended_host(int rank) {
  if (rank == 1) return "b";
  return rank == 4 ? "c" : "a";
}

bool uses_gpu() {
  static const bool gpu = backend_under_test() == "nccl" || backend_under_test() == "pinned";
  return gpu;
}

}  // namespace halay::test

int main(int argc, char** argv) {
  using namespace halay::test;
  testing::InitGoogleTest(&argc, argv);
  const int rank = halay::launched_rank().value_or(0);
  const std::string backend = backend_under_test();
  if (uses_gpu()) {
    if (!find_gpu() || (backend == "nccl" && !halay::nccl_built())) {
      if (rank == 0) std::cout << "Skipped: this needs a GPU, and a build that can use it.\n";
      return kSkipped;
    }
    setenv("HALAY_GPU_OPERATIONS", backend == "nccl" ? "nccl" : "host", 1);
    select_gpu();
  }
  if (backend == "mpi") setenv("HALAY_CPU_OPERATIONS", "mpi", 1);
  if (backend == "hosts") setenv("HALAY_HOST_ID", pretended_host(rank).c_str(), 1);
  setenv("HALAY_STALL_CHECK_TIME_SECONDS", "30", 0);
  setenv("HALAY_STALL_SHUTDOWN_TIME_SECONDS", "90", 0);

  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank != 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankReporter);
  halay::init();
  const int failed = RUN_ALL_TESTS();
  const testing::UnitTest& run = *testing::UnitTest::GetInstance();
  if (failed != 0 || run.test_to_run_count() == 0) return 1;
  return run.successful_test_count() == 0 ? kSkipped : 0;
}
