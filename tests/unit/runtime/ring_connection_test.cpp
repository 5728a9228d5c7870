#include "runtime/ipc/ring_connection.h"

#include <gtest/gtest.h>

#include <random>
#include <thread>

namespace halay {
namespace {

using Letter = std::pair<std::uint8_t, std::string>;

// Some fill a frame to the byte, and some are longer than the whole ring.
std::vector<Letter> letters(unsigned seed) {
  constexpr std::size_t kFrame = sizeof(RingConnection::Ring::Frame::bytes);
  std::mt19937 random(seed);
  std::vector<Letter> all(300);
  for (auto& [kind, bytes] : all) {
    const std::array<std::size_t, 5> sizes{1, 1 + random() % 100, kFrame, 2 * kFrame + 1,
                                           1 + random() % (30 * kFrame)};
    kind = random() % 3;
    bytes.resize(sizes.at(random() % sizes.size()));
    for (char& byte : bytes) byte = static_cast<char>(random());
  }
  return all;
}

class Tubes : public testing::Test {
 protected:
  std::array<Doorbell, 2> bells;
  std::vector<RingConnection::Ring> rings{2};
  std::array<RingConnection, 2> ends{RingConnection(1, bells[1], rings[0], rings[1]),
                                     RingConnection(0, bells[0], rings[1], rings[0])};
};

TEST_F(Tubes, CarryMessagesOfAnySizeInOrderBothWaysAtOnce) {
  const std::array sent{letters(1), letters(2)};
  const auto work = [&](int end) {
    std::vector<Letter> received;
    const RingConnection::Deliver keep = [&](int from, std::uint8_t kind, std::string_view bytes) {
      EXPECT_EQ(from, 1 - end);
      received.emplace_back(kind, bytes);
    };
    for (const auto& [kind, bytes] : sent[end]) {
      ends[end].send(kind, bytes);
      if (kind == 0) ends[end].progress(keep);
    }
    while (ends[end].is_backed_up() || received.size() < sent[1 - end].size()) {
      if (!ends[end].progress(keep)) std::this_thread::yield();
    }
    EXPECT_TRUE(received == sent[1 - end]);
  };
  const std::jthread other(work, 1);
  work(0);
}

TEST_F(Tubes, NeverBlockOnAReceiverThatDoesNotRead) {
  bells[1].listen(Doorbell::kCallers);
  ends[0].send(0, std::string(sizeof(RingConnection::Ring), 'x'));
  EXPECT_TRUE(ends[0].is_backed_up());
  EXPECT_FALSE(ends[0].progress(nullptr));
  EXPECT_EQ(bells[1].ticket(Doorbell::kCallers), 1);
}

}  // namespace
}  // namespace halay
