// What a program makes once goes on working when the process-wide runtime is started again.

#include <halay/torch.h>

#include <deque>

#include "tests/support/errors.h"

namespace halay::test {
namespace {

using torch::Tensor;

// The weights' gradient is `slope` in each pass.
struct Walker {
  explicit Walker(const OptimizerOptions& options = {}) : optimizer(weights, 1.0, options) {}

  void pass(double slope) { ((weights[0].sum() + weights[1].sum()) * slope).backward(); }

  // Clears after the step, so that a gradient from before would count.
  void step(double slope, bool set_to_none = true) {
    pass(slope);
    optimizer.step();
    optimizer.zero_grad(set_to_none);
  }

  void rewind() {
    for (const Tensor& weight : weights) weight.detach().zero_();
  }
  double value() const { return weights[1][0].item<double>(); }

  std::vector<Tensor> weights{torch::zeros({3}, at::kDouble).requires_grad_(),
                              torch::zeros({5}, at::kDouble).requires_grad_()};
  Distributed<torch::optim::SGD> optimizer;
};

class SecondInit : public testing::Test {
 protected:
  SecondInit() {
    init();
    own_ = rank();
    all_ = size();
  }

  // Rank 0 alone, and the others together.
  void split() const {
    std::vector<int> ranks{own_ == 0 ? 0 : 1};
    for (int r = 2; own_ != 0 && r < all_; ++r) ranks.push_back(r);
    shutdown();
    init_among({.ranks = ranks});
  }

  static void unite() {
    shutdown();
    init();
  }

  double mean() const { return (all_ + 1) / 2.0; }  // Of rank + 1.

  int own_ = 0, all_ = 0;
};

TEST_F(SecondInit, KeepsModulesGraphsAndSharedTensors) {
  shutdown();
  SyncBatchNorm norm(1);
  split();
  const Tensor shared = empty_shared({1024}).fill_(1);
  allreduce_(shared);
  norm(torch::randn({2, 1}));
  unite();
  const Tensor input = torch::full({2, 1}, rank() + 1.0).requires_grad_();
  const Tensor output = norm(input);
  EXPECT_NEAR(output[0].item<double>(),
              (rank() + 1 - mean()) / std::sqrt((all_ * all_ - 1) / 12.0 + 1e-5), 1e-4);
  const Tensor loss = allreduce(output).sum();
  unite();
  EXPECT_NO_THROW(loss.backward());
  allreduce_(shared.fill_(rank() + 1));
  EXPECT_NEAR(shared[1023].item<double>(), mean(), 1e-6);
}

TEST_F(SecondInit, KeepsOptimizersOfEachKindWhateverTheirPast) {
  split();
  std::deque<Walker> unused(own_ == 0 ? 2 : 0);
  std::deque<Walker> walkers;
  walkers.emplace_back(OptimizerOptions{.overlap_bytes = SIZE_MAX});
  walkers.emplace_back(OptimizerOptions{.overlap_bytes = 0});
  walkers.emplace_back(OptimizerOptions{.name = "half", .compression = Compression::Fp16});
  walkers.emplace_back(OptimizerOptions{.num_groups = 1, .overlap_bytes = SIZE_MAX});
  walkers.emplace_back(OptimizerOptions{.backward_passes_per_step = 2});
  Walker adasum({.op = Adasum});
  for (Walker& walker : walkers) {
    for (int step = 0; step < (own_ == 0 ? 1 : 3); ++step) walker.step(1);
    walker.pass(100);  // Its buckets leave, and no step follows.
    walker.rewind();
  }
  adasum.pass(100);
  unite();
  for (Walker& walker : walkers) {
    for (int step = 0; step < 3; ++step) walker.step(rank() + 1);
    EXPECT_NEAR(walker.value(), -3 * mean(), 1e-9);
  }
  adasum.step(rank() == 0 ? 1 : 0);
  EXPECT_NEAR(adasum.value(), -1, 1e-9);
}

TEST_F(SecondInit, MakesASamplerDivideAmongTheNewRanks) {
  split();
  DistributedSampler sampler(all_, {.shuffle = false});
  unite();
  EXPECT_EQ(sampler.size(), 1);
  EXPECT_EQ(sampler.next(all_), std::vector<std::size_t>(1, rank()));
}

TEST_F(SecondInit, KeepsSparseGradientsSparse) {
  split();
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(all_, 1).sparse(true));
  table->weight.detach().zero_();
  Distributed<torch::optim::SGD> optimizer(table, 1.0);
  table(torch::tensor({0})).sum().backward();
  unite();
  table(torch::tensor({rank()})).backward(torch::ones({1, 1}));
  optimizer.step();
  EXPECT_TRUE(table->weight.grad().is_sparse());
  EXPECT_TRUE(table->weight.allclose(torch::full({all_, 1}, -1.0 / all_)));
}

TEST_F(SecondInit, ClearsGradientsAsTheLoopDoes) {
  if (all_ == 1) GTEST_SKIP() << "needs other ranks";
  Walker removing, zeroing;
  for (int step = 0; step < 2; ++step) {
    removing.step(1);
    zeroing.step(1, /*set_to_none=*/false);
  }
  removing.pass(1);
  zeroing.pass(1);
  const void* memory = zeroing.weights[0].grad().const_data_ptr();
  unite();
  EXPECT_FALSE(removing.weights[0].grad().defined());
  ASSERT_TRUE(zeroing.weights[0].grad().defined());
  EXPECT_EQ(zeroing.weights[0].grad().const_data_ptr(), memory);
  EXPECT_FALSE(zeroing.weights[0].grad().any().item<bool>());
}

TEST_F(SecondInit, StillFindsDriftAndUpdatesRanksThatJoined) {
  if (all_ == 1) GTEST_SKIP() << "needs other ranks";
  split();
  Walker walker;
  unite();
  for (int step = 0; step < rank(); ++step) walker.step(1);  // Rank 0 never votes.
  join();
  EXPECT_LT(walker.value(), 0);
  walker.step(1);
  unite();
  walker.weights[0].detach().fill_(rank());
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"replicas differ"}, [&] { walker.step(1); }));
}

TEST_F(SecondInit, PairsOptimizersWhoseFirstStepARankHasMissedInAJoin) {
  if (all_ == 1) GTEST_SKIP() << "needs other ranks";
  split();
  Walker early({.overlap_bytes = SIZE_MAX}), late({.overlap_bytes = SIZE_MAX});
  unite();
  for (int step = 0; step < 2 * rank(); ++step) early.step(1);
  join();
  Walker fresh;
  for (Walker* walker : {&late, &fresh, &early}) {
    walker->rewind();
    for (int step = 0; step < 2; ++step) walker->step(rank() + 1);
    EXPECT_NEAR(walker->value(), -2 * mean(), 1e-9);
  }
}

TEST_F(SecondInit, RefusesAnOptimizerOfAProcessSet) {
  if (all_ == 1) GTEST_SKIP() << "needs other ranks";
  Walker walker({.process_set = add_process_set({0})});
  unite();
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"Add the set again"}, [&] { walker.step(1); }));
  walker.optimizer.step_without_synchronize();
  EXPECT_EQ(walker.value(), -1);
}

}  // namespace
}  // namespace halay::test
