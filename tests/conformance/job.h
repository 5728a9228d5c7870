#pragma once

// The ranks under test: the processes of an MPI job, or with HALAY_TEST_THREADS=N that many threads
// of this process, whose messages are delayed at random. With HALAY_TEST_STORE=1 the processes meet
// through a store, and only the tests themselves use MPI.

#include <halay/runtime.h>

#include <functional>
#include <thread>

namespace halay::test {

/// Runs `body` as every rank of this process, and waits for all. An exception fails the test.
void on_each_rank(const std::function<void()>& body);

/// A further thread of the calling rank.
std::jthread start_thread_of_rank(std::function<void()> body);

/// The calling thread's rank, counted within this process.
int rank_in_process();
int ranks_in_process();

/// As Runtime::transport() names it.
std::string transport_under_test();

/// Every rank must call it. Over threads, the runtime must be destroyed on every rank at once.
std::unique_ptr<Runtime> make_runtime(Settings settings);

/// The root's bytes, which go past Halay's runtime. All ranks must give equally many, and none
/// returns before all have called.
std::string broadcast_beside_halay(std::string bytes, int root);

}  // namespace halay::test
