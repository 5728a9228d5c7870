#include "runtime/backends/net/net_backend.h"

#include <gtest/gtest.h>

#include "runtime/transport/threads/thread_job.h"

namespace halay {
namespace {

// Its messages are short, so they leave without a receiver, and the transport stores them.
TEST(NetBackend, StopsASenderWhoseReceiverFallsBehind) {
  constexpr std::size_t kChunk = 1024, kBytes = 1000 * kChunk;
  using enum Batch::Kind;
  for (const auto& [kind, has_second_source] :
       {std::pair(Broadcast, false), {Broadcast, true}, {Alltoall, false}}) {
    const auto job = threads::connect(2);
    const std::vector<std::byte> sent(kBytes, std::byte{7});
    std::vector<std::byte> kept(kBytes), received(kBytes);
    std::array<std::byte, 2> small{};
    std::deque<NetBackend> backends;
    std::array<Batch, 2> batches;
    for (int rank = 0; rank < 2; ++rank) {
      Batch& batch = batches.at(rank);
      batch.lay_out(kind, 2);
      if (kind == Alltoall) {
        batch.scatter_bytes = kBytes;
        Lane& lane = rank == 0 ? batch.lanes[1] : batch.incoming[0];
        lane.append(sent.data(), received.data(), kBytes);
      } else {
        batch.lane_from(0).append(sent.data(), rank == 0 ? kept.data() : received.data(), kBytes);
        if (has_second_source) batch.lane_from(1).append(&small.at(rank), &small.at(rank), 1);
      }
      const Channel channel(job[rank].transport, *Group::world(rank, 2), Traffic::Cpu);
      backends
          .emplace_back(BulkChannel(channel, kChunk), std::vector<std::vector<int>>{{0}, {1}},
                        Reducer(Simd::Auto), kChunk)
          .start(batch);
    }

    backends[1].progress();
    while (backends[0].progress()) {
    }
    EXPECT_EQ(batches[0].state, Batch::State::Running);
    for (int turn = 0; turn < 100'000; ++turn) backends[turn % 2].progress();
    for (const Batch& batch : batches) EXPECT_EQ(batch.state, Batch::State::Finished);
    EXPECT_TRUE(received == sent);
  }
}

}  // namespace
}  // namespace halay
