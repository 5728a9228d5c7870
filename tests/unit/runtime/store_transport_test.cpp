// What every transport of a job without MPI promises. The ranks are in one process.

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <numeric>
#include <thread>
#include <utility>

#include "runtime/transport/store/store_job.h"
#include "tests/support/errors.h"
#include "tests/support/folder_store.h"
#include "tests/support/scratch.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

class StoreTransport : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int kLastTag = 1 << 30;
  static constexpr std::size_t kLongCount = 3 << 20;  // More than a socket holds.

  void SetUp() override {
    if (GetParam() == "ucx" && !HALAY_WITH_UCX) GTEST_SKIP() << "needs a build with UCX";
    const Scratch folder;
    std::vector<std::jthread> threads(3);
    for (int rank = 0; rank < 3; ++rank) {
      threads[rank] = std::jthread([&, rank] {
        Settings settings;
        settings.host_id = GetParam() == "ucx" && rank == 1 ? "b" : "a";
        const Rendezvous own{std::make_shared<FolderStore>(folder.path()), rank, 3, 20s};
        ranks[rank] = store::connect(own, settings, "").value_or(JobConnection{}).transport;
      });
    }
  }

  void TearDown() override {
    std::vector<std::jthread> threads;
    threads.reserve(ranks.size());
    for (auto& transport : ranks) threads.emplace_back([&] { transport.reset(); });
  }

  template <typename Values>
  Transfer send(int from, int to, int tag, const Values& values) {
    return ranks[from]->send(to, tag, std::as_bytes(std::span(values)));
  }

  template <typename Values>
  Transfer receive(int rank, int from, int tag, Values& room) {
    return ranks[rank]->receive(from, tag, std::as_writable_bytes(std::span(room)));
  }

  // Lets all ranks progress meanwhile.
  void finish(int rank, Transfer& transfer) {
    const Clock::time_point deadline = Clock::now() + 5s;
    while (!ranks[rank]->test(transfer)) {
      ASSERT_LT(Clock::now(), deadline);
      for (const auto& transport : ranks) {
        if (transport) transport->sleep(50us);
      }
    }
  }

  void finish(int rank, Transfer&& transfer) { finish(rank, transfer); }

  static std::vector<int> long_message() {
    std::vector<int> values(kLongCount);
    std::iota(values.begin(), values.end(), 0);
    return values;
  }

  std::array<std::shared_ptr<Transport>, 3> ranks;
  std::array<int, 1> one{};
};

TEST_P(StoreTransport, PairsBySenderAndTagInOrder) {
  const std::vector<int> large = long_message();
  const std::array first{1}, second{2}, other{3};
  std::array sends{send(1, 0, kLastTag, large), send(1, 0, kLastTag, first), send(1, 0, 0, second)};
  finish(2, send(2, 0, kLastTag, other));
  finish(0, receive(0, 1, 0, one));
  EXPECT_EQ(one, second);
  finish(0, receive(0, 2, kLastTag, one));
  EXPECT_EQ(one, other);
  std::vector<int> room(kLongCount);
  finish(0, receive(0, 1, kLastTag, room));
  EXPECT_TRUE(room == large);
  Transfer any = receive(0, kAnyPeer, kLastTag, room);
  finish(0, any);
  EXPECT_EQ(std::tuple(any.peer, any.bytes, room[0]), std::tuple(1, sizeof(int), 1));
  for (Transfer& transfer : sends) finish(1, transfer);

  Transfer to_itself = send(2, 2, 5, second);
  finish(2, receive(2, 2, 5, one));
  finish(2, to_itself);
  EXPECT_EQ(one, second);
}

TEST_P(StoreTransport, RefusesAMessageThatIsTooLong) {
  const std::array two{1, 2};
  finish(1, send(1, 0, 0, two));
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"from rank 1", "too long"},
                    [&] { finish(0, receive(0, 1, 0, one)); }));
}

TEST_P(StoreTransport, GoesOnAfterCancelledTransfers) {
  std::array<int, 1> unused{};
  Transfer cancelled = receive(0, 1, 1, unused);
  ranks[0]->cancel(cancelled, nullptr);
  auto large = std::make_shared<std::vector<int>>(long_message());
  cancelled = send(1, 0, 2, *large);
  ranks[1]->cancel(cancelled, large);
  const std::weak_ptr<void> owner = std::exchange(large, nullptr);

  const std::array seven{7};
  finish(1, send(1, 0, 1, seven));
  finish(0, receive(0, 1, 1, one));
  EXPECT_EQ(one, seven);
  EXPECT_EQ(unused[0], 0);
  ranks[1]->abort();
  EXPECT_TRUE(owner.expired());
}

TEST_P(StoreTransport, BlamesOnlyTheLostRankAndDeliversWhatItSent) {
  const std::array last{9};
  const std::vector<int> large = long_message();
  std::vector<int> room(kLongCount);
  finish(2, send(2, 0, 0, last));
  Transfer never_taken = send(1, 2, 0, large), never_finished = send(2, 0, 3, large);
  Transfer any = receive(0, kAnyPeer, 1, room);
  const Clock::time_point start = Clock::now();
  Transfer broken_off = send(2, 0, 1, large);
  ranks[2]->abort();
  for (Transfer* transfer : {&never_finished, &broken_off}) ranks[2]->cancel(*transfer, nullptr);

  for (const int rank : {0, 1}) {
    EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 2 (a) is lost"},
                      [&] { finish(rank, receive(rank, 2, 4, one)); }));
  }
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 2"}, [&] { finish(1, never_taken); }));
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 2"}, [&] { finish(0, send(0, 2, 0, last)); }));
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 2"}, [&] { finish(0, receive(0, 2, 3, room)); }));
  finish(0, receive(0, 2, 0, one));
  EXPECT_EQ(one, last);
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 2 (a) is lost"}, [&] {
    for (; Clock::now() < start + 5s; ranks[0]->sleep(10ms)) ranks[0]->check_peers();
  }));
  EXPECT_GE(Clock::now() - start, 500ms);
  EXPECT_NO_THROW(ranks[0]->check_among(std::array{0, 1}));

  EXPECT_FALSE(ranks[0]->test(any));
  finish(1, send(1, 0, 1, last));
  finish(0, any);
  EXPECT_EQ(any.peer, 1);
}

TEST_P(StoreTransport, KeepsTheLastMessagesOfARankThatEndsInOrder) {
  constexpr int kCount = 200;
  const std::vector<char> frame(Transport::kEagerBytes, 'x');
  finish(0, send(0, 1, 1, one));  // Rank 1 never takes it.
  for (int i = 0; i < kCount; ++i) finish(1, send(1, 0, 0, frame));
  std::atomic<bool> has_ended = false;
  const std::jthread ends([&, transport = std::move(ranks[1])]() mutable {
    transport.reset();
    has_ended = true;
  });
  while (!has_ended) {
    for (const int rank : {0, 2}) ranks[rank]->sleep(1ms);
  }
  for (int i = 0; i < kCount; ++i) {
    std::vector<char> room(frame.size());
    finish(0, receive(0, 1, 0, room));
    ASSERT_EQ(room, frame);
  }
}

TEST_P(StoreTransport, SleepsUntilAMessageComes) {
  Transfer awaited = receive(0, 1, 0, one);
  const std::array five{5};
  const Clock::time_point start = Clock::now();
  const std::jthread sender([&] {
    std::this_thread::sleep_for(50ms);
    Transfer sent = send(1, 0, 0, five);
    EXPECT_TRUE(ranks[1]->test(sent));
  });
  int sleeps = 0;
  for (; !ranks[0]->test(awaited); ++sleeps) ranks[0]->sleep(20s);
  EXPECT_LT(sleeps, 10);
  EXPECT_LT(Clock::now() - start, 10s);
}

INSTANTIATE_TEST_SUITE_P(Over, StoreTransport, testing::Values("socket", "ucx"));

}  // namespace
}  // namespace halay::test
