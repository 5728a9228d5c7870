#include <gtest/gtest.h>
#include <halay/hooks.h>

#include <algorithm>
#include <thread>

#include "runtime/transport/store/exchange.h"
#include "support/text.h"
#include "tests/support/errors.h"
#include "tests/support/folder_store.h"
#include "tests/support/scratch.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

class StoreExchange : public testing::Test {
 protected:
  std::vector<std::string> exchange(int rank, int size, const std::string& bytes,
                                    std::chrono::milliseconds limit = 20s) {
    StartWait wait(rank, limit, settings);
    return store::exchange({store, rank, size}, "round", bytes, wait);
  }

  // The ranks start in this order, each after the one before has had time to be misled.
  static void in_order(const std::vector<int>& ranks, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    for (const int rank : ranks) {
      threads.emplace_back(body, rank);
      std::this_thread::sleep_for(10ms);
    }
  }

  void expect_exchange(const std::vector<int>& order, const std::string& label) {
    std::vector<std::string> all(order.size());
    for (const int rank : order) all[rank] = concat(label, '\0', rank);
    in_order(order, [&](int rank) { EXPECT_EQ(exchange(rank, std::ssize(all), all[rank]), all); });
  }

  Scratch folder;
  std::shared_ptr<KeyValueStore> store = std::make_shared<FolderStore>(folder.path());
  Settings settings;
};

TEST_F(StoreExchange, IsNotMisledByOldKeysInAnyOrderOfArrival) {
  for (const char* key : {"round/call", "round/answer/1", "round/table"})
    store->set(key, "\xff\xff");
  std::vector<int> order{0, 1, 2};
  for (int start = 0; start < 6; ++start, std::ranges::next_permutation(order)) {
    expect_exchange(order, std::to_string(start));
  }
  expect_exchange({1, 0}, "smaller");
  expect_exchange({3, 2, 1, 0}, "larger");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 5);
}

TEST_F(StoreExchange, NamesTheMissingRanksInAWarningAndAtItsLimit) {
  expect_exchange({0, 1, 2, 3}, "old");
  settings.stall_check_time = 0.5s;
  testing::internal::CaptureStderr();
  in_order({2, 0}, [&](int rank) {
    EXPECT_TRUE(
        fails(ErrorCode::Timeout, {"for ranks 1, 3"}, [&] { exchange(rank, 4, "", 800ms); }));
  });
  EXPECT_TRUE(mentions(testing::internal::GetCapturedStderr(),
                       {"the start of rank 0", "the start of rank 2", "s for ranks 1, 3.\n"}));
  // The call that is left misses ranks 1 and 3, but that is no longer the reason.
  EXPECT_TRUE(fails(ErrorCode::Timeout, {"for rank 0."}, [&] { exchange(2, 4, "", 20ms); }));
}

TEST_F(StoreExchange, TakesARankThatGaveUpAndCameAgain) {
  const std::vector<std::string> all{"a", "second try", "c"};
  const std::jthread first([&] { EXPECT_EQ(exchange(0, 3, "a"), all); });
  EXPECT_TRUE(fails(ErrorCode::Timeout, {}, [&] { exchange(1, 3, "first try", 50ms); }));
  in_order({2, 1}, [&](int rank) { EXPECT_EQ(exchange(rank, 3, all[rank]), all); });
}

TEST_F(StoreExchange, RefusesRanksThatDifferInTheSize) {
  in_order({0, 1}, [&](int rank) {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"size", "2", "3"},
                      [&] { exchange(rank, 3 - rank, ""); }));
  });
  EXPECT_TRUE(fails(ErrorCode::Timeout, {"a job of 3 ranks and not of 5"},
                    [&] { exchange(4, 5, "", 20ms); }));
}

TEST_F(StoreExchange, CanBeInterrupted) {
  set_interruption_check([] { throw std::domain_error("Ctrl-C"); });
  EXPECT_THROW(exchange(0, 2, ""), std::domain_error);
  EXPECT_THROW(exchange(1, 2, ""), std::domain_error);
  set_interruption_check(nullptr);
}

TEST_F(StoreExchange, ReportsAStoreThatFails) {
  store = std::make_shared<FolderStore>(folder / "absent");
  EXPECT_TRUE(
      fails(ErrorCode::Aborted, {"the store failed", "rank 1"}, [&] { exchange(0, 2, ""); }));
}

}  // namespace
}  // namespace halay::test
