#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

using Indices = std::vector<std::int64_t>;

struct Counting : torch::data::datasets::Dataset<Counting, std::int64_t> {
  std::int64_t get(std::size_t index) override { return static_cast<std::int64_t>(index); }
  std::optional<std::size_t> size() const override { return 103; }
};

Indices epoch_of(auto& loader) {
  Indices seen;
  for (const Indices& batch : *loader) seen.insert(seen.end(), batch.begin(), batch.end());
  return seen;
}

// How often the ranks have each sample between them.
Tensor uses_of(const Indices& shard) {
  return allgather(torch::tensor(shard, at::kLong)).bincount({}, 103);
}

TEST(Sampler, GivesDisjointShardsInAnotherOrderEachEpoch) {
  for (const int workers : {0, 2}) {
    DistributedSampler sampler(103);
    auto loader = torch::data::make_data_loader(Counting(), sampler,
                                                torch::data::DataLoaderOptions(8).workers(workers));
    const Indices first = epoch_of(loader), second = epoch_of(loader);
    EXPECT_NE(first, second);
    for (const Indices& shard : {first, second}) {
      EXPECT_TRUE(shard.size() == 103U / size() && shard.size() == sampler.size());
      EXPECT_EQ(uses_of(shard).max().item<int>(), 1);
    }
    sampler.set_epoch(0, 5);
    EXPECT_EQ(epoch_of(loader), Indices(first.begin() + 5, first.end()));
    EXPECT_EQ(epoch_of(loader), second);
  }
}

TEST(Sampler, PadsOrKeepsTheRemainder) {
  const auto shard = [](std::size_t samples, const SamplerOptions& options) {
    auto loader =
        torch::data::make_data_loader(Counting(), DistributedSampler(samples, options), 8);
    return epoch_of(loader);
  };
  EXPECT_TRUE(uses_of(shard(103, {.remainder = Remainder::Keep})).eq(1).all().item<bool>());
  const Indices padded = shard(103, {.remainder = Remainder::Pad});
  EXPECT_EQ(padded.size(), (102 + size()) / size());
  EXPECT_EQ(uses_of(padded).min().item<int>(), 1);
  EXPECT_EQ(shard(1, {.remainder = Remainder::Pad}), Indices{0});
  EXPECT_EQ(shard(0, {.remainder = Remainder::Pad}), Indices{});
  EXPECT_EQ(shard(103, {.shuffle = false}).at(1), size() + rank());
  EXPECT_NE(shard(103, {.seed = 1UL << 40}), shard(103, {}));
  EXPECT_TRUE(size() == 1 ||
              fails(ErrorCode::InvalidArgument, {"would drop them all"}, [&] { shard(1, {}); }));
}

TEST(Sampler, GoesOnFromWhereItWasSaved) {
  DistributedSampler sampler(103);
  for (const std::size_t taken : {7, 200}) {
    sampler.reset();
    sampler.next(taken);
    std::stringstream file;
    torch::save(sampler, file);
    DistributedSampler resumed(103);
    torch::load(resumed, file);
    resumed.reset();
    if (taken == 200) sampler.reset();
    EXPECT_EQ(resumed.next(9).value(), sampler.next(9).value());
  }
}

}  // namespace
}  // namespace halay::test
