#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "runtime/transport/threads/thread_job.h"
#include "tests/support/errors.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

TEST(ThreadTransport, KeepsEachSendersOrderAndMixesTheSenders) {
  const auto job = threads::connect(3, {.seed = 1, .longest_delay = 200ms});
  constexpr int kCount = 40;
  for (int number = 0; number < kCount; ++number) {
    Transport& sender = *job[1 + number % 2].transport;
    Transfer sent = sender.send(0, 7, std::as_bytes(std::span(&number, 1)));
    ASSERT_TRUE(sender.test(sent));
  }
  std::vector<int> arrived(kCount);
  std::array<int, 3> last{0, -1, -1};
  for (int& number : arrived) {
    Transfer transfer =
        job[0].transport->receive(kAnyPeer, 7, std::as_writable_bytes(std::span(&number, 1)));
    while (!job[0].transport->test(transfer)) job[0].transport->sleep(1ms);
    ASSERT_EQ(transfer.peer, 1 + number % 2);
    EXPECT_EQ(transfer.bytes, sizeof(number));
    EXPECT_GT(number, std::exchange(last.at(transfer.peer), number));
  }
  EXPECT_FALSE(std::ranges::is_sorted(arrived));
}

TEST(Bootstrap, GathersBytesOfAnyLengthOnAnyNumberOfRanks) {
  for (int size = 1; size <= 11; ++size) {
    const auto job = threads::connect(size, {.seed = 2, .longest_delay = 100us});
    std::vector<std::string> all(size);
    for (int rank = 0; rank < size; ++rank)
      all[rank].assign(rank % 3 * 3000, static_cast<char>(rank));
    std::vector<std::jthread> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank] = std::jthread([&, rank] {
        Bootstrap& own = *job[rank].bootstrap;
        EXPECT_EQ(allgather(own, all[rank]), all);
        EXPECT_TRUE(any_rank(own, rank == size - 1));
        EXPECT_FALSE(any_rank(own, false));
      });
    }
  }
}

TEST(Bootstrap, GivesUpAtItsDeadline) {
  const auto job = threads::connect(2);
  EXPECT_TRUE(fails(ErrorCode::Timeout, {"stopped answering"},
                    [&] { job[0].bootstrap->allgather("alone", Clock::now() + 10ms); }));
}

}  // namespace
}  // namespace halay::test
