// Sends, receives and subgroups.

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <set>

#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

Request send_of(const Bytes& bytes, int to, std::int64_t tag = 0) {
  return {.signature = {.collective = Collective::Send,
                        .dtype = DataType::UInt8,
                        .shape = {std::ssize(bytes)},
                        .root = to},
          .input = bytes.data(),
          .tag = tag};
}

Request receive_of(Bytes& room, int from, std::int64_t tag = 0) {
  return {.signature = {.collective = Collective::Receive,
                        .dtype = DataType::UInt8,
                        .shape = {std::ssize(room)},
                        .root = from},
          .output = room.data(),
          .tag = tag};
}

// In an offer, in one piece, and in more pieces than can be under way.
constexpr std::array<std::size_t, 5> kMessageLengths{0, 2048, 2049, 32'768, 600'001};

Bytes message_of(int from, int to, std::size_t index) {
  std::minstd_rand random(1 + from + 10 * to + 100 * index);
  Bytes bytes(kMessageLengths[index]);
  for (std::size_t at = 0; at < bytes.size(); at += 61)
    bytes[at] = static_cast<std::byte>(random());
  return bytes;
}

std::int64_t sum_in(Runtime& group, std::int64_t value) {
  group.run(
      {.signature = allreduce_of(DataType::Int64, {}, Sum), .input = &value, .output = &value});
  return value;
}

CONFORMANCE_TEST(MessagesOfOnePeerAndTagKeepTheirOrder) {
  if (on_gpu()) GTEST_SKIP() << "the runtime sends only from the CPU";
  std::deque<Bytes> sent, received;
  std::vector<Work> works;
  const auto for_each_message = [](const auto& action) {
    for (std::size_t index = 0; index < kMessageLengths.size(); ++index) {
      for (int peer = 0; peer < size(); ++peer) action(peer, index, static_cast<int>(index % 2));
    }
  };
  // Half of the ranks receive first, so that offers both meet receives and wait for them.
  for (const bool sends : {rank() % 2 == 0, rank() % 2 != 0}) {
    for_each_message([&](int peer, std::size_t index, int tag) {
      works.push_back(runtime().submit(
          sends ? send_of(sent.emplace_back(message_of(rank(), peer, index)), peer, tag)
                : receive_of(received.emplace_back(kMessageLengths[index]), peer, tag)));
    });
  }
  EXPECT_EQ(sum_in(runtime(), 1), size());  // They use up no automatic name.
  for (Work& work : works) work.wait();
  auto next = received.begin();
  for_each_message([&](int peer, std::size_t index, int /*tag*/) {
    EXPECT_TRUE(*next++ == message_of(peer, rank(), index))
        << "message " << index << " of rank " << peer;
  });
}

CONFORMANCE_TEST(AReceiveFromAnyRankTellsTheSenderAndAMismatchReachesBoth) {
  if (on_gpu() || size() == 1) GTEST_SKIP() << "needs another rank, on the CPU";
  const int last = size() - 1;
  if (rank() != last) runtime().run(send_of(message_of(rank(), last, 3), last, 7));
  std::vector<int> senders;
  for (int i = 0; rank() == last && i < last; ++i) {
    Bytes room(kMessageLengths[3]);
    senders.push_back(
        static_cast<int>(runtime().run(receive_of(room, kAnyRank, 7)).tally().front()));
    EXPECT_TRUE(room == message_of(senders.back(), last, 3));
  }
  EXPECT_EQ(std::set(senders.begin(), senders.end()).size(), senders.size());

  Bytes room(rank() == 0 ? 5 : 6, std::byte{9});
  if (rank() != 0 && rank() != last) return;
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"rank 0 sends uint8 [5]", "expects uint8 [6]"}, [&] {
    runtime().run(rank() == 0 ? send_of(room, last) : receive_of(room, 0));
  }));
  EXPECT_EQ(std::ranges::count(room, std::byte{9}), std::ssize(room));
}

CONFORMANCE_TEST(ASubgroupCountsItsRanksInTheOrderOfItsList) {
  if (on_gpu() || size() < 3) GTEST_SKIP() << "needs three ranks, on the CPU";
  if (rank() == 1) return;
  std::vector<int> ranks;
  for (int each = size() - 1; each >= 0; --each) {
    if (each != 1) ranks.push_back(each);
  }
  const std::unique_ptr<Runtime> group = runtime().subgroup(ranks, 60s);
  const int own = group->place().rank, members = group->place().size;
  EXPECT_EQ(ranks.at(own), rank());
  EXPECT_EQ(sum_in(*group, rank()), size() * (size() - 1) / 2 - 1);

  Bytes room(kMessageLengths[4]);
  std::atomic<bool> has_arrived = false;
  Work receiving = group->submit(receive_of(room, kAnyRank));
  receiving.on_complete([&] { has_arrived = true; });
  group->run(send_of(message_of(own, 0, 4), (own + 1) % members));
  while (!has_arrived) std::this_thread::sleep_for(1ms);
  const int before = (own + members - 1) % members;
  EXPECT_EQ(receiving.tally().front(), before);
  EXPECT_TRUE(room == message_of(before, 0, 4));

  if (rank() == 0) return;
  EXPECT_TRUE(fails(ErrorCode::RankLeft, {"needs rank 0 "},
                    [&] { group->run(receive_of(room, members - 1)); }));
  EXPECT_TRUE(fails(ErrorCode::RankLeft, {"needs rank 0 "},
                    [&] { group->run(send_of(room, members - 1)); }));
}

}  // namespace
}  // namespace halay::test
