// Ops pair up by name, whatever the order, the thread and the timing.

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>

#include "tests/conformance/fixture.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using enum DataType;

// The same on every rank, but for the rows of an allgather.
Signature random_signature(unsigned seed, int rank, int size) {
  std::mt19937 random(seed);
  const DataType dtype = kDataTypes.at(random() % kDataTypes.size());
  const auto count = static_cast<std::int64_t>(random() % (random() % 8 == 0 ? 9000 : 70));
  const ReduceOp op = kOps.at(random() % kOps.size());
  switch (random() % 4) {
    case 0: return broadcast_of(dtype, {count}, static_cast<int>(random() % size));
    case 1: return allgather_of(dtype, {(count + rank) % 3, count});
    default: return allreduce_of(dtype, {count}, is_defined(dtype, op) ? op : Sum);
  }
}

std::vector<unsigned> shuffled(unsigned first, unsigned count, unsigned seed) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), first);
  std::ranges::shuffle(order, std::mt19937(seed));
  return order;
}

CONFORMANCE_TEST(PairsOpsThatRanksSubmitInDifferentOrders) {
  for (unsigned round = 0; round < 4; ++round) {
    const std::vector<unsigned> order = shuffled(0, 60, round * 100 + rank());
    std::vector<Op> ops;
    for (const unsigned i : order) {
      // Every other round, the cached names come back as other ops.
      const Signature signature = random_signature(i + round / 2, rank(), size());
      ops.push_back(start_small("op" + std::to_string(i), signature, i));
      if (ops.size() % 16 == 15U - rank()) std::this_thread::sleep_for(1ms);
    }
    for (std::size_t i = ops.size(); i-- > 0;) EXPECT_TRUE(is_right(ops[i], order[i]));
  }
}

CONFORMANCE_TEST(TakesOpsFromSeveralThreads) {
  constexpr unsigned kThreads = 4, kOpsEach = 24;
  runtime();
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    // Two threads block on each op, one polls, and one waits at the end.
    threads.push_back(start_thread_of_rank([thread] {
      std::vector<std::pair<Op, unsigned>> later;
      const unsigned order_seed = thread == 3 ? rank() : 0;
      for (const unsigned i : shuffled(thread * kOpsEach, kOpsEach, order_seed)) {
        Op op = start_small("op" + std::to_string(i), random_signature(i, rank(), size()), i);
        while (thread == 2 && !op.work->poll()) std::this_thread::yield();
        if (thread == 3) {
          later.emplace_back(std::move(op), i);
        } else {
          EXPECT_TRUE(is_right(op, i));
        }
      }
      for (auto& [op, seed] : later) EXPECT_TRUE(is_right(op, seed));
    }));
  }
}

CONFORMANCE_TEST(LetsOtherOpsPassOneThatARankHasYetToSubmit) {
  const Signature signature = allreduce_of(Float32, {10}, Sum);
  std::optional<Op> held;
  if (rank() != size() - 1) held = start_small("held", signature, 1);
  Op passing = start_small("passing", signature, 2);
  EXPECT_TRUE(is_right(passing, 2));
  EXPECT_TRUE(!held || !held->work->poll());
  runtime().run({.name = "looked", .signature = {.collective = Collective::Barrier}});
  if (!held) held = start_small("held", signature, 1);
  EXPECT_TRUE(is_right(*held, 1));
}

CONFORMANCE_TEST(FinishesAnOpInTheBackgroundAndThenLetsGoOfIt) {
  if (on_gpu()) GTEST_SKIP() << "reads the buffer from the host";
  for (const std::int64_t count : {3, 400'000}) {
    std::vector<float> values(count, static_cast<float>(rank() + 1));
    std::atomic<bool> released = false;
    runtime().submit({.signature = allreduce_of(Float32, {count}, Max),
                      .input = values.data(),
                      .output = values.data(),
                      .owner = std::shared_ptr<void>(&released, [&](void*) { released = true; })});
    while (!released) std::this_thread::sleep_for(1ms);  // No call that could drive the engine.
    EXPECT_EQ(std::ranges::count(values, static_cast<float>(size())), count);
  }
}

CONFORMANCE_TEST(KeepsAnOldHandleApartFromTheNextOpOfItsName) {
  Op gather = start_small("again", allgather_of(Int32, {rank() + 1}), 1);
  EXPECT_TRUE(is_right(gather, 1));
  for (unsigned seed = 2; seed < 5; ++seed) {
    Op sum = start_small("again", allreduce_of(Float32, {seed}, Sum), seed);
    EXPECT_TRUE(gather.work->poll());
    EXPECT_TRUE(is_right(sum, seed));
    EXPECT_TRUE(sum.work->tally().empty());
  }
  EXPECT_TRUE(is_right(gather, 1));
}

CONFORMANCE_TEST(NegotiatesMoreNamesAtOnceThanTheWayBetweenRanksHolds) {
  std::vector<Work> works;
  for (const unsigned i : shuffled(0, 100, rank())) {
    works.push_back(runtime().submit({.name = std::string(4000, 'n') + std::to_string(i),
                                      .signature = {.collective = Collective::Barrier},
                                      .votes = {i, 1U << rank()}}));
  }
  for (Work& work : works) {
    work.wait();
    EXPECT_EQ(std::to_string(work.tally()[0]), work.name().substr(4000));
    EXPECT_EQ(work.tally()[1], (1U << size()) - 1);
  }
}

CONFORMANCE_TEST(HoldsEveryRankAtABarrier) {
  for (int late = 0; late < size(); ++late) {
    const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
    if (rank() == late) std::this_thread::sleep_for(10ms);
    std::string arrival = std::to_string(now());
    arrival.resize(20, ' ');
    runtime().run({.signature = {.collective = Collective::Barrier}});
    const std::int64_t departure = now();
    EXPECT_GE(departure, std::stoll(broadcast_beside_halay(arrival, late)));
  }
}

CONFORMANCE_TEST(CombinesTheVotesOfABarrier) {
  const Work work = runtime().run({.signature = {.collective = Collective::Barrier},
                                   .votes = {1U << rank(), 0, rank() == 0 ? ~0ULL : 0}});
  EXPECT_EQ(std::vector(work.tally().begin(), work.tally().end()),
            (std::vector<std::uint64_t>{(1U << size()) - 1, 0, ~0ULL}));
}

CONFORMANCE_TEST(TakesAnyTextAsAName) {
  const std::string longest(4096, 'n');
  for (const std::string& name :
       {std::string("a\0b", 3), std::string("\"\\\n\xff\xc3\xa9"), longest}) {
    Op op = start_small(name, allreduce_of(Int32, {2}, Sum), 5);
    EXPECT_TRUE(is_right(op, 5));
    EXPECT_EQ(op.work->name(), name);
  }
}

}  // namespace
}  // namespace halay::test
