// Hosts larger than the machine: the ranks are threads, or take turns on one.

#include "runtime/backends/shm/shm_backend.h"

#include <gtest/gtest.h>
#include <halay/hooks.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "runtime/backends/chunk_size.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/thread.h"

namespace halay {
namespace {

using Kind = Batch::Kind;
using Floats = std::vector<float>;

constexpr std::array kKinds{Kind::Allreduce, Kind::Broadcast, Kind::Allgather, Kind::Alltoall,
                            Kind::Reducescatter};

void on_threads(int count, const std::function<void(int)>& task) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(task, i);
}

// Compute threads whose number changes at every call.
class MadeUpPool {
 public:
  MadeUpPool() {
    runs = 0;
    set_compute_threads(&kThreads);
  }
  MadeUpPool(const MadeUpPool&) = delete;
  MadeUpPool& operator=(const MadeUpPool&) = delete;
  ~MadeUpPool() { set_compute_threads(nullptr); }

  static inline std::atomic<int> runs = 0;

 private:
  static constexpr ComputeThreads kThreads{[] {
                                             thread_local int calls = 0;
                                             return ++calls % 4 + 1;
                                           },
                                           [](int tasks, const std::function<void(int)>& task) {
                                             ++runs;
                                             on_threads(tasks, task);
                                           }};
};

// The ranks share one mapping, so that ThreadSanitizer sees them use the same addresses.
struct MadeUpHost {
  MadeUpHost(int ranks, std::size_t chunk_bytes, Striping striping = {})
      : region_bytes(striping.stripes * ShmBackend::region_bytes(chunk_bytes, ranks)),
        doorbells(ranks) {
    const auto job = threads::connect(ranks);
    on_threads(ranks, [&](int rank) {
      auto own = std::make_shared<Segment>(*job[rank].bootstrap, region_bytes);
      EXPECT_EQ(own->problem(), "");
      if (rank == 0) segment = std::move(own);
    });
    HostMemory memory{segment, 0, {}, 0};
    for (Doorbell& doorbell : doorbells) memory.doorbells.push_back(&doorbell);
    for (; memory.rank < ranks; ++memory.rank) {
      backends.emplace_back(memory, Reducer(Simd::Auto), chunk_bytes, striping);
    }
  }

  // Steps the ranks from `first` on, until none can move.
  void settle(std::size_t first = 0) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (std::size_t i = first; i < backends.size(); ++i) moved |= backends[i].progress();
    }
  }

  std::size_t region_bytes;
  std::vector<Doorbell> doorbells;
  std::shared_ptr<Segment> segment;
  std::deque<ShmBackend> backends;
};

// Sums of these depend on their order.
float value_of(int rank, std::size_t index) {
  return static_cast<float>((index * 7919 + std::size_t{104729} * rank) % 10007 + 1) / 3;
}

// One rank's part in a batch with lanes of `count` floats, each of which has two pieces.
struct RankBatch {
  RankBatch(Kind kind, std::size_t count, int rank, int ranks) {
    batch.lay_out(kind, ranks);
    batch.scatter_bytes = count * sizeof(float);
    const bool gathers = kind == Kind::Allgather || kind == Kind::Alltoall;
    input.resize(batch.scatters() ? count * ranks : count);
    output.resize(gathers ? count * ranks : count);
    for (std::size_t i = 0; i < input.size(); ++i) input[i] = value_of(rank, i);
    const auto fill = [count](Lane& lane, const float* from, float* to) {
      const std::size_t head = count / 3;
      for (const auto& [at, size] : {std::pair(std::size_t{0}, head), {head, count - head}}) {
        lane.append(reinterpret_cast<const std::byte*>(from == nullptr ? from : from + at),
                    reinterpret_cast<std::byte*>(to == nullptr ? to : to + at),
                    size * sizeof(float));
      }
    };

    const int root = static_cast<int>(count % ranks);
    if (kind == Kind::Allreduce) fill(batch.lanes[0], input.data(), output.data());
    expected.resize(output.size());
    for (int peer = 0; peer < ranks; ++peer) {
      if (kind == Kind::Broadcast && peer != root) continue;
      const bool is_own = peer == rank;
      const std::size_t place = gathers ? peer * count : 0;
      if (batch.scatters()) {
        fill(batch.lanes[peer], &input[peer * count], is_own ? &output[place] : nullptr);
      } else if (kind != Kind::Allreduce) {
        fill(batch.lane_from(peer), is_own ? input.data() : nullptr, &output[place]);
      }
      if (kind == Kind::Alltoall && !is_own) fill(batch.incoming[peer], nullptr, &output[place]);
      for (std::size_t i = 0; i < count; ++i) {
        expected[place + i] += value_of(peer, batch.scatters() ? rank * count + i : i);
      }
    }
  }

  bool is_right() const { return batch.state == Batch::State::Finished && output == expected; }

  Batch batch;
  Floats input, output, expected;
};

// Like a caller: it sleeps whenever it cannot move, so a ring that is missing fails the test.
void wait_for(const Batch& batch, ShmBackend& backend, Doorbell& doorbell) {
  constexpr std::chrono::seconds kLimit(30);
  while (batch.state != Batch::State::Finished) {
    const std::uint32_t ticket = doorbell.ticket(Doorbell::kCallers);
    doorbell.listen(Doorbell::kCallers);
    if (backend.progress()) continue;
    const Clock::time_point begin = Clock::now();
    doorbell.sleep(Doorbell::kCallers, ticket, kLimit);
    ASSERT_LT(Clock::now() - begin, kLimit);
  }
}

// Every kind with every count, all under way at once. Each third rank has no compute threads.
void run_every_kind(int ranks, std::size_t chunk_bytes, int stripes,
                    std::initializer_list<std::size_t> counts) {
  MadeUpHost host(ranks, chunk_bytes, {.stripes = stripes, .cores = 4});
  on_threads(ranks, [&](int rank) {
    std::optional<Waiting> waiting;
    if (rank % 3 != 1) waiting.emplace();
    std::deque<RankBatch> batches;
    for (const std::size_t count : counts) {
      for (const Kind kind : kKinds) {
        host.backends[rank].start(batches.emplace_back(kind, count, rank, ranks).batch);
      }
    }
    wait_for(batches.back().batch, host.backends[rank], host.doorbells[rank]);
    for (const RankBatch& each : batches) {
      EXPECT_TRUE(each.is_right())
          << "rank " << rank << " of " << ranks << ", kind " << static_cast<int>(each.batch.kind)
          << ", " << each.output.size() << " floats";
    }
  });
}

// Up to 8 ranks have flags of their own. 9 and 65 leave nodes with one child, and 73 has 3 levels.
TEST(ShmBackend, RunsEveryKindOnDozensOfRanks) {
  for (const int ranks : {1, 2, 3, 8, 9, 19}) run_every_kind(ranks, 4096, 1, {1, 12, 13, 5000, 3});
  for (const int ranks : {65, 73}) run_every_kind(ranks, 16384, 1, {1, 700, 3});
}

TEST(ShmBackend, SharesStripesAmongAnyNumberOfThreadsOnEachRank) {
  for (const auto& [ranks, stripes] : {std::pair(2, 8), {3, 3}, {11, 4}}) {
    const MadeUpPool pool;
    run_every_kind(ranks, 2048, stripes, {20001, 1, 4500, 100});
    EXPECT_GT(MadeUpPool::runs, 0);
  }
}

TEST(ShmBackend, MovesMoreThanACacheHolds) {
  MadeUpHost host(3, 1 << 17);
  for (const Kind kind : {Kind::Allgather, Kind::Alltoall, Kind::Allreduce}) {
    const std::size_t count = (std::size_t{kind == Kind::Allreduce ? 6U : 2U} << 20) + 1;
    std::deque<RankBatch> batches;
    for (int rank = 0; rank < 3; ++rank) {
      host.backends[rank].start(batches.emplace_back(kind, count, rank, 3).batch);
    }
    ASSERT_TRUE(ShmPlan::of(batches[0].batch, {0, 4 * count}, 1 << 17, 0, 3).exceeds_cache);
    host.settle();
    for (const RankBatch& each : batches) EXPECT_TRUE(each.is_right());
  }
}

TEST(ShmBackend, LeavesComputeThreadsAloneUnlessTheirOwnerWaitsAndHasTheCores) {
  const MadeUpPool pool;
  const auto runs_in_a_sum = [](int cores) {
    MadeUpHost host(2, 1024, {.stripes = 4, .cores = cores});
    std::deque<RankBatch> batches;
    for (int rank = 0; rank < 2; ++rank) {
      host.backends[rank].start(batches.emplace_back(Kind::Allreduce, 20000, rank, 2).batch);
    }
    host.settle();
    for (const RankBatch& each : batches) EXPECT_TRUE(each.is_right());
    return MadeUpPool::runs.exchange(0);
  };
  EXPECT_EQ(runs_in_a_sum(4), 0);
  const Waiting waiting;
  EXPECT_GT(runs_in_a_sum(4), 0);
  EXPECT_EQ(runs_in_a_sum(1), 0);
  std::jthread([&] {
    enter_background_thread("background");
    const Waiting also;
    EXPECT_EQ(runs_in_a_sum(4), 0);
  }).join();

  const pid_t child = fork();
  if (child == 0) _exit(idle_compute_threads() == nullptr ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(ShmBackend, WakesNoComputeThreadWhileARankIsLate) {
  const MadeUpPool pool;
  const Waiting waiting;
  MadeUpHost host(2, 1024, {.stripes = 4, .cores = 4});
  RankBatch early(Kind::Allreduce, 20000, 1, 2);
  host.backends[1].start(early.batch);
  host.settle();
  MadeUpPool::runs = 0;
  for (int i = 0; i < 8; ++i) EXPECT_FALSE(host.backends[1].progress());
  EXPECT_EQ(MadeUpPool::runs, 0);
}

TEST(ShmBackend, RingsEachRankOfALargeHostOnceForAStep) {
  constexpr int kRanks = 40;
  MadeUpHost host(kRanks, 1024);
  std::deque<RankBatch> batches;
  int rings = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    host.backends[rank].start(batches.emplace_back(Kind::Allreduce, 1, rank, kRanks).batch);
  }
  for (int turn = 0; turn < 4 * kRanks; ++turn) {
    for (Doorbell& doorbell : host.doorbells) doorbell.listen(Doorbell::kCallers);
    host.backends[turn % kRanks].progress();
    for (const Doorbell& doorbell : host.doorbells) rings += doorbell.listeners == 0 ? 1 : 0;
  }
  for (const RankBatch& each : batches) EXPECT_TRUE(each.is_right());
  EXPECT_GE(rings, kRanks - 1);
  EXPECT_LE(rings, 3 * kRanks);
}

// Each rank reserves its own region, which puts that on its memory node.
TEST(ShmBackend, StagesWhatARankSumsInThatRanksRegion) {
  constexpr int kRanks = 3;
  constexpr std::size_t kSlice = 1024;
  for (const Kind kind : {Kind::Allreduce, Kind::Reducescatter}) {
    MadeUpHost host(kRanks, 1 << 16);
    RankBatch last(kind, kind == Kind::Allreduce ? kRanks * kSlice : kSlice, 2, kRanks);
    host.backends[2].start(last.batch);
    host.settle();
    for (int slice = 0; slice < kRanks; ++slice) {
      for (int rank = 0; rank < kRanks; ++rank) {
        const void* found = memmem(host.segment->region(rank), host.region_bytes,
                                   &last.input[slice * kSlice], kSlice * sizeof(float));
        EXPECT_EQ(found != nullptr, rank == slice && rank != 2) << slice << ' ' << rank;
      }
    }
  }
}

TEST(ShmBackend, FinishesABroadcastOnItsRootOnceThatHasStaged) {
  MadeUpHost host(2, 1 << 16);
  RankBatch root(Kind::Broadcast, 1000, 0, 2), receiver(Kind::Broadcast, 1000, 1, 2);
  host.backends[0].start(root.batch);
  host.settle();
  EXPECT_TRUE(root.is_right());
  std::ranges::fill(root.input, 0);
  host.backends[1].start(receiver.batch);
  host.settle();
  EXPECT_TRUE(receiver.is_right());
}

TEST(ShmPlan, KeepsSlicesLongOnLargeHosts) {
  Batch batch;
  batch.lay_out(Kind::Allreduce, 1);
  for (const int ranks : {16, 64, 100, 256}) {
    const std::size_t chunk = choose_chunk_bytes({}, {.ranks = ranks});
    EXPECT_LE(ShmBackend::region_bytes(chunk, ranks), std::size_t{4100} << 10);
    EXPECT_GE(ShmPlan::of(batch, {0, 1 << 24}, chunk, 0, ranks).step_bytes, 4096);
    EXPECT_GE(ShmPlan::of(batch, {0, 1 << 13}, chunk, 0, ranks).run_bytes, 1024);
  }
}

TEST(Striping, FollowsTheCoresAndSparesASmallSharedMemory) {
  constexpr std::size_t kMiB = 1 << 20, kPlenty = std::size_t{1} << 40;
  EXPECT_EQ(stripes_for(0.5, kMiB, kPlenty), 1);
  EXPECT_EQ(stripes_for(1.9, kMiB, kPlenty), 1);
  EXPECT_EQ(stripes_for(3, kMiB, kPlenty), 3);
  EXPECT_EQ(stripes_for(64, kMiB, kPlenty), 8);
  EXPECT_EQ(stripes_for(64, 32 * kMiB, kPlenty), 2);
  EXPECT_EQ(stripes_for(64, kMiB, 64 * kMiB), 4);
  EXPECT_EQ(stripes_for(64, 8 * kMiB, 64 * kMiB), 1);

  const auto job = threads::connect(3);
  on_threads(3, [&](int rank) {
    const Striping striping = agree_on_striping(*job[rank].bootstrap, 4 - rank, 1024);
    EXPECT_EQ(striping.stripes, 2);
    EXPECT_EQ(striping.cores, 4 - rank);
  });
}

}  // namespace
}  // namespace halay
