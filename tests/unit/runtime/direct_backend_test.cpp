// One thread steps the back ends of all ranks, so each test decides who is ahead.

#include "runtime/backends/direct/direct_backend.h"

#include <gtest/gtest.h>
#include <halay/shared_memory.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <ranges>
#include <thread>

#include "runtime/transport/threads/thread_job.h"
#include "tests/support/errors.h"

namespace halay {
namespace {

// Lists the batches that it is handed, and leaves them unfinished.
struct HandedOver final : Backend {
  std::string_view name() const override { return "SHM"; }
  void start(Batch& batch) override { batches.push_back(&batch); }
  bool progress() override { return false; }
  bool needs_polling() const override { return false; }

  std::vector<Batch*> batches;
};

class DirectHost {
 public:
  explicit DirectHost(int size) : backends(size), staged(size), doorbells_(size) {
    const auto job = threads::connect(size);
    std::vector<Doorbell*> doorbells;
    doorbells.reserve(size);
    for (Doorbell& doorbell : doorbells_) doorbells.push_back(&doorbell);
    std::vector<std::jthread> ranks;
    ranks.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back([&, rank] {
        Bootstrap& host = *job[rank].bootstrap;
        const auto segment = std::make_shared<Segment>(host, DirectBackend::region_bytes());
        auto other = std::make_unique<HandedOver>();
        staged[rank] = other.get();
        backends[rank] = std::make_unique<DirectBackend>(
            std::move(other), HostMemory{segment, 0, doorbells, rank},
            PeerArenas::connect(host).value(), Reducer(Simd::Auto));
      });
    }
  }

  void settle() const {
    for (bool moved = true; moved;) {
      moved = false;
      for (const auto& backend : backends) moved |= backend && backend->progress();
    }
  }

  void abandon(int rank) {
    EXPECT_TRUE(backends[rank]->abandon());
    backends[rank].reset();
  }

  std::vector<std::unique_ptr<DirectBackend>> backends;
  std::vector<HandedOver*> staged;

 private:
  std::vector<Doorbell> doorbells_;
};

// Element i is `first` + i.
class SharedInts {
 public:
  SharedInts(std::size_t count, int first)
      : memory_(allocate_shared_memory(count * sizeof(int)), free_shared_memory),
        values_(static_cast<int*>(memory_.get()), count) {
    std::iota(values_.begin(), values_.end(), first);
  }

  std::byte* at(std::size_t index) const { return reinterpret_cast<std::byte*>(&values_[index]); }

  bool counts(int first, int step) const {
    return std::ranges::all_of(
        values_, [&](int value) { return value == std::exchange(first, first + step); });
  }

  Batch allreduce(std::size_t cut = 0) const {
    Batch batch;
    batch.reduction.dtype = DataType::Int32;
    batch.lay_out(Batch::Kind::Allreduce, 0);
    batch.lanes[0].append(at(0), at(0), cut * sizeof(int));
    batch.lanes[0].append(at(cut), at(cut), (values_.size() - cut) * sizeof(int));
    return batch;
  }

 private:
  std::shared_ptr<void> memory_;
  std::span<int> values_;
};

// More than one call of progress() takes on.
constexpr std::size_t kManyInts = 1'200'001;

TEST(DirectBackend, ReducesWithoutTheOtherBackEnd) {
  for (const int size : {2, 3, 5}) {
    DirectHost host(size);
    std::vector<SharedInts> tensors;
    std::deque<Batch> batches;
    for (int rank = 0; rank < size; ++rank) {
      batches.push_back(tensors.emplace_back(kManyInts, rank).allreduce(/*cut=*/rank * 1001));
      host.settle();
      EXPECT_TRUE(tensors[0].counts(0, 1));
      host.backends[rank]->start(batches.back());
    }
    host.settle();
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_EQ(batches[rank].state, Batch::State::Finished);
      EXPECT_TRUE(tensors[rank].counts(size * (size - 1) / 2, size));
      EXPECT_TRUE(host.staged[rank]->batches.empty());
    }
  }
}

TEST(DirectBackend, BroadcastsIntoOrdinaryMemory) {
  DirectHost host(2);
  const SharedInts sent(kManyInts, 7);
  std::vector<int> received(kManyInts);
  std::array<Batch, 2> batches;
  batches[0].lane_from(1).append(nullptr, reinterpret_cast<std::byte*>(received.data()),
                                 kManyInts * sizeof(int));
  batches[1].lane_from(1).append(sent.at(0), sent.at(0), kManyInts * sizeof(int));
  for (int rank = 0; rank < 2; ++rank) {
    batches.at(rank).kind = Batch::Kind::Broadcast;
    host.backends[rank]->start(batches.at(rank));
  }
  while (host.backends[1]->progress()) {
  }
  EXPECT_EQ(batches[1].state, Batch::State::Running);  // Its buffer has yet to be read.
  host.settle();
  for (const Batch& batch : batches) EXPECT_EQ(batch.state, Batch::State::Finished);
  EXPECT_TRUE(std::ranges::equal(received, std::views::iota(7, 7 + static_cast<int>(kManyInts))));
}

TEST(DirectBackend, ReducesIntoOrdinaryMemoryUnlessARankWorksInPlace) {
  for (const bool in_place : {false, true}) {
    DirectHost host(2);
    const std::array inputs{SharedInts(kManyInts, 0), SharedInts(kManyInts, 1)};
    std::array batches{inputs[0].allreduce(), inputs[1].allreduce()};
    std::array outputs{std::vector<int>(kManyInts), std::vector<int>(kManyInts)};
    for (int rank = 0; rank < 2; ++rank) {
      Piece& piece = batches.at(rank).lanes[0].pieces[0];
      if (rank == 0 || !in_place)
        piece.output = reinterpret_cast<std::byte*>(outputs.at(rank).data());
      host.backends[rank]->start(batches.at(rank));
    }
    host.settle();
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_EQ(host.staged[rank]->batches.size(), in_place ? 1 : 0);
      EXPECT_EQ(outputs.at(rank).back(), in_place ? 0 : 2 * kManyInts - 1);
      EXPECT_TRUE(inputs.at(rank).counts(rank, 1));
    }
  }
}

// Rank 2 declines the first batch, and is at the third before the others look.
TEST(DirectBackend, HandsOverInOneOrderIfOneRankDeclines) {
  DirectHost host(3);
  constexpr std::size_t kInts = DirectBackend::kLeastBytes;
  std::vector<int> ordinary(kInts);
  std::vector<SharedInts> tensors;
  std::deque<Batch> batches;
  for (int rank = 0; rank < 3; ++rank) {
    for (const std::size_t count : {kInts, std::size_t{1}, kInts})
      batches.push_back(tensors.emplace_back(count, rank).allreduce());
  }
  batches[6].lanes[0].pieces[0].output = reinterpret_cast<std::byte*>(ordinary.data());
  for (std::size_t i = 0; i < batches.size(); ++i) host.backends[i / 3]->start(batches[i]);
  EXPECT_EQ(host.staged[2]->batches.size(), 2);
  host.settle();
  for (std::size_t rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(host.staged[rank]->batches,
              (std::vector{&batches[3 * rank], &batches[3 * rank + 1]}));
    EXPECT_TRUE(tensors[3 * rank].counts(static_cast<int>(rank), 1));
    EXPECT_TRUE(tensors[3 * rank + 2].counts(3, 3));
  }
}

TEST(DirectBackend, NeitherWritesToNorFinishesWithARankThatGaveUp) {
  for (const int steps_of_peer : {0, 1}) {
    DirectHost host(2);
    const SharedInts own(kManyInts, 0), peers(kManyInts, 1);
    std::array batches{own.allreduce(), peers.allreduce()};
    host.backends[0]->start(batches[0]);
    host.backends[1]->start(batches[1]);
    while (host.backends[0]->progress()) {
    }
    for (int step = 0; step < steps_of_peer; ++step) host.backends[1]->progress();
    host.abandon(0);
    std::fill(own.at(0), own.at(kManyInts - 1) + sizeof(int), std::byte{0});
    host.settle();
    EXPECT_TRUE(own.counts(0, 0));
    EXPECT_EQ(batches[1].state, Batch::State::Running);
    EXPECT_TRUE(in_shared_memory(own.at(0), 1));
  }
}

// The peer's step ends in an exception, and so it looks as one that was stopped there does.
TEST(DirectBackend, TakesItsBufferAwayFromAPeerThatIsStuckInIt) {
  DirectHost host(2);
  const SharedInts own(kManyInts, 0), peers(kManyInts, 1);
  const std::uint64_t offset = Arena::get().locate(own.at(0), 1).value();
  std::array batches{own.allreduce(), peers.allreduce()};
  host.backends[0]->start(batches[0]);
  host.backends[1]->start(batches[1]);
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &before), 0);
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit none{pages * sysconf(_SC_PAGESIZE) + (4 << 20), before.rlim_max};  // No window fits.
  ASSERT_EQ(setrlimit(RLIMIT_AS, &none), 0);
  const testing::AssertionResult failed = test::fails(
      ErrorCode::Aborted, {"cannot be mapped", "memory"}, [&] { host.backends[1]->progress(); });
  ASSERT_EQ(setrlimit(RLIMIT_AS, &before), 0);
  EXPECT_TRUE(failed);

  host.abandon(0);
  EXPECT_FALSE(in_shared_memory(own.at(0), 1));
  const std::vector<int> late(kManyInts, -1);
  const std::size_t bytes = kManyInts * sizeof(int);
  ASSERT_EQ(pwrite(Arena::get().file()->get(), late.data(), bytes, static_cast<off_t>(offset)),
            bytes);
  EXPECT_TRUE(own.counts(0, 1));
}

}  // namespace
}  // namespace halay
