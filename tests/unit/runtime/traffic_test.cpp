// What whole runtimes put on the links between their hosts. The ranks are threads.

#include <gtest/gtest.h>
#include <halay/runtime.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "runtime/transport/fabric.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/text.h"
#include "tests/support/scratch.h"
#include "tests/support/variables.h"

namespace halay::test {
namespace {

struct Sent {
  std::atomic<std::size_t> bytes = 0, messages = 0, longest = 0;
};

// Counts one rank's messages, by their receivers.
class CountingTransport final : public Transport {
 public:
  CountingTransport(std::shared_ptr<Transport> inner, int size)
      : sent(size), inner_(std::move(inner)) {}

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    sent[peer].bytes += message.size();
    ++sent[peer].messages;
    sent[peer].longest = std::max(sent[peer].longest.load(), message.size());
    return inner_->send(peer, tag, message);
  }
  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    return inner_->receive(peer, tag, room);
  }
  bool test(Transfer& transfer) override { return inner_->test(transfer); }
  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override {
    inner_->cancel(transfer, owner);
  }
  void check_among(std::span<const int> ranks) override { inner_->check_among(ranks); }
  void sleep(Duration limit) override { inner_->sleep(limit); }
  void abort() noexcept override { inner_->abort(); }

  std::vector<Sent> sent;

 private:
  std::shared_ptr<Transport> inner_;
};

class CountedJob {
 public:
  /// `layout` has each host's number of ranks.
  explicit CountedJob(const std::vector<int>& layout) {
    for (int host = 0; host < std::ssize(layout); ++host)
      host_of.insert(host_of.end(), layout[host], host);
    std::vector<JobConnection> connections = threads::connect(size());
    for (JobConnection& job : connections)
      job.transport =
          transports.emplace_back(std::make_shared<CountingTransport>(job.transport, size()));
    runtimes_.resize(size());
    on_each_rank([&](int rank) {
      const Settings settings{.stall_check_disable = true,
                              .host_id = concat("host", host_of[rank])};
      runtimes_[rank] = std::make_unique<Runtime>(settings, connections[rank]);
    });
  }
  CountedJob(const CountedJob&) = delete;
  CountedJob& operator=(const CountedJob&) = delete;
  ~CountedJob() {
    on_each_rank([&](int rank) { runtimes_[rank].reset(); });
  }

  int size() const { return static_cast<int>(host_of.size()); }

  /// Counts afresh, and runs one op on `count` floats, of which a rank's are all 1 more than its
  /// number.
  void run(Collective collective, std::int64_t count) {
    for (const auto& transport : transports) {
      for (Sent& sent : transport->sent) sent.bytes = sent.messages = sent.longest = 0;
    }
    on_each_rank([&](int rank) {
      const std::int64_t given = collective == Collective::Allgather ? count / size() : count;
      const std::vector<float> input(given, static_cast<float>(rank + 1));
      std::vector<float> output(collective == Collective::Reducescatter ? count / size() : count);
      runtimes_[rank]->run({.signature = {.collective = collective, .shape = {given}, .op = Sum},
                            .input = input.data(),
                            .output = output.data(),
                            .allocate = [&](std::size_t) { return output.data(); }});
      if (collective == Collective::Reduce && rank != 0) return;
      std::vector<float> expected(output.size());
      for (std::int64_t i = 0; i < std::ssize(expected); ++i)
        expected[i] = static_cast<float>(result_of(collective, i * size() / count));
      EXPECT_TRUE(output == expected) << name_of(collective) << " on rank " << rank;
    });
  }

  std::vector<int> host_of;
  std::vector<std::shared_ptr<CountingTransport>> transports;

 private:
  std::int64_t result_of(Collective collective, std::int64_t block) const {
    if (collective == Collective::Allgather || collective == Collective::Alltoall) return block + 1;
    return collective == Collective::Broadcast ? 1 : size() * (size() + 1) / 2;
  }

  void on_each_rank(const std::function<void(int)>& body) const {
    std::vector<std::jthread> ranks(size());
    for (int rank = 0; rank < size(); ++rank) ranks[rank] = std::jthread(body, rank);
  }

  std::vector<std::unique_ptr<Runtime>> runtimes_;
};

// The most that some host cannot avoid sending or receiving, as a part of the op's largest tensor.
double least_on_busiest_link(Collective collective, const std::vector<int>& layout) {
  const double ranks = std::reduce(layout.begin(), layout.end());
  const auto hosts = static_cast<double>(layout.size());
  double most = 0;
  for (const int own : layout) {
    const double others = (ranks - own) / ranks;
    most = std::max(most, collective == Collective::Alltoall ? own * others : others);
  }
  if (collective == Collective::Allreduce) return 2 * (hosts - 1) / hosts;
  return collective == Collective::Broadcast || collective == Collective::Reduce ? 1 : most;
}

constexpr std::array kCollectives{Collective::Allreduce,     Collective::Broadcast,
                                  Collective::Allgather,     Collective::Alltoall,
                                  Collective::Reducescatter, Collective::Reduce};

TEST(Traffic, OfEveryCollectiveCrossesEachLinkOnce) {
  constexpr std::int64_t kCount = 60L << 14;  // Every number of ranks here divides it.
  for (const std::vector<int>& layout :
       {std::vector{2, 2}, {3, 1}, {1, 1, 1}, {2, 1, 1}, {2, 2, 2}, {1, 3, 2}, {3, 1, 1, 1}}) {
    CountedJob job(layout);
    for (const Collective collective : kCollectives) {
      SCOPED_TRACE(name_of(collective));
      SCOPED_TRACE(testing::PrintToString(layout));
      job.run(collective, kCount);
      std::vector<double> of_host(layout.size()), to_host(layout.size());
      for (int from = 0; from < job.size(); ++from) {
        double of_rank = 0;
        for (int to = 0; to < job.size(); ++to) {
          const double part =
              static_cast<double>(job.transports[from]->sent[to].bytes) / (4 * kCount);
          if (job.host_of[from] == job.host_of[to]) {
            EXPECT_EQ(part, 0) << "ranks of one host have shared memory";
          }
          of_rank += part;
          to_host[job.host_of[to]] += part;
        }
        of_host[job.host_of[from]] += of_rank;
        if (collective != Collective::Broadcast && collective != Collective::Reduce) {
          EXPECT_GT(of_rank, 0.04) << "rank " << from << " carries no share";
        }
      }
      const double bound = 1.03 * least_on_busiest_link(collective, layout);
      EXPECT_LE(std::ranges::max(of_host), bound);
      EXPECT_LE(std::ranges::max(to_host), bound);
    }
  }
}

TEST(Traffic, OfASmallOpIsOneMessageEachWayOnEachLinkOfTheTree) {
  for (const auto& [layout, count] :
       {std::pair(std::vector{1, 1}, 2), {{1, 1}, 16384}, {{1, 1, 1}, 30}, {{2, 2}, 40}}) {
    CountedJob job(layout);
    for (const Collective collective : kCollectives) {
      job.run(collective, count);
      std::size_t messages = 0;
      for (const auto& transport : job.transports) {
        for (const Sent& sent : transport->sent) messages += sent.messages;
      }
      EXPECT_EQ(messages, 2 * (layout.size() - 1)) << name_of(collective) << " of " << count;
    }
  }
}

TEST(Traffic, IsNotCutForTcpOnOtherFabrics) {
  CountedJob job({1, 1});
  job.run(Collective::Allreduce, 1 << 20);
  EXPECT_GT(job.transports[0]->sent[1].longest, kTcpMessageBytes);
}

TEST(Fabric, IsFastWithAnActivePortThatTheSettingsAllow) {
  const Scratch devices;
  ScopedVariables variables;
  variables.set("OMPI_MCA_pml", nullptr);
  variables.set("UCX_TLS", nullptr);
  EXPECT_FALSE(has_fast_fabric(devices.path()));
  devices.write("infiniband/mlx5_0/ports/1/state", "1: DOWN\n");
  EXPECT_FALSE(has_fast_fabric(devices.path()));
  devices.write("infiniband/mlx5_0/ports/2/state", "4: ACTIVE\n");
  for (const auto& [transports, is_fast] :
       {std::pair("", true), {"rc,tcp", true}, {"^tcp,sm", true}, {"tcp,self,cuda_copy", false}}) {
    variables.set("UCX_TLS", transports);
    EXPECT_EQ(has_fast_fabric(devices.path()), is_fast) << transports;
  }
}

}  // namespace
}  // namespace halay::test
