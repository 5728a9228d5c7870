// Compression::power_sgd, against the algorithm as its paper gives it.

#include <halay/torch/elastic.h>

#include <limits>
#include <sstream>

#include "tests/torch/power_sgd/reference.h"
#include "tests/torch/training.h"

namespace halay::test {
namespace {

Tensor zero_weight(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  return torch::zeros(shape, at::device(test_device()).dtype(type)).requires_grad_();
}

OptimizerOptions low_rank(int rank, int warm_up_steps = 0) {
  return {.compression = Compression::power_sgd(rank, {.warm_up_steps = warm_up_steps}),
          .overlap_bytes = SIZE_MAX};
}

// Weights whose gradients the test dictates, and the results that they should have.
struct Compressing {
  // How many backward passes reach a weight on rank `r`, or -1 if that rank has joined.
  using Passes = std::function<int(int r, std::size_t position)>;
  static int once(int /*r*/, std::size_t /*position*/) { return 1; }

  // Those with several dimensions are compressed, unless they have fewer than 100 elements.
  Compressing(std::vector<Tensor> parameters, OptimizerOptions given)
      : weights(std::move(parameters)), options(std::move(given)) {
    wrap();
    for (std::size_t i = 0; i < weights.size(); ++i) {
      if (weights[i].dim() < 2 || weights[i].numel() < 100) continue;
      const std::int64_t rows = weights[i].size(0);
      references.try_emplace(i, rows, weights[i].numel() / rows, options.compression.rank, size());
    }
  }

  void wrap() { optimizer.emplace(weights, optim::SGDOptions(0.01), options); }

  Tensor values(int r, std::size_t position, int pass) const {
    const auto seed = steps * 50 + static_cast<int>(position) * 5 + pass;
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(r * 10'000 + seed);
    return torch::randint(-4, 5, weights[position].sizes(), generator, torch::kDouble);
  }

  void backward(const Passes& passes) {
    optimizer->zero_grad();
    for (int pass = 0; pass < 3; ++pass) {
      for (std::size_t i = 0; i < weights.size(); ++i) {
        if (pass >= passes(rank(), i)) continue;
        weights[i].backward(values(rank(), i, pass).to(weights[i].options()));
      }
    }
  }

  // Undefined if no rank has a gradient.
  Tensor expected(std::size_t position, const Passes& passes) {
    std::vector<Tensor> gradients(size());
    Tensor sum = torch::zeros(weights[position].sizes(), torch::kDouble);
    bool is_used = false;
    for (int r = 0; r < size(); ++r) {
      if (passes(r, position) < 0) continue;
      gradients[r] = torch::zeros_like(sum);
      for (int pass = 0; pass < passes(r, position); ++pass)
        gradients[r] += values(r, position, pass);
      sum += gradients[r];
      is_used |= passes(r, position) > 0;
    }
    if (!is_used) return {};
    if (references.contains(position) && steps >= options.compression.options.warm_up_steps)
      sum = references.at(position).step(gradients).view(sum.sizes());
    return options.op == Sum ? sum : sum / size();
  }

  void step(const Passes& passes = once) {
    const bool has_joined = passes(rank(), 0) < 0;
    if (!has_joined) {
      backward(passes);
      optimizer->step();
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const Tensor wanted = expected(i, passes), gradient = weights[i].grad();
      if (has_joined) continue;
      ASSERT_EQ(gradient.defined(), wanted.defined()) << "weight " << i << ", step " << steps;
      if (!wanted.defined()) continue;
      const auto distance = ((gradient.cpu() - wanted).norm() / wanted.norm()).item<double>();
      EXPECT_LT(distance, gradient.itemsize() == 2 ? 5e-3 : 5e-4)
          << "weight " << i << ", step " << steps;
    }
    ++steps;
  }

  void train(int count) {
    for (int i = 0; i < count; ++i) step();
    for (const Tensor& weight : weights)
      EXPECT_TRUE(close(weight.detach(), broadcast(weight.detach(), 0))) << "the ranks differ";
  }

  std::vector<Tensor> weights;
  OptimizerOptions options;
  std::optional<Distributed<optim::SGD>> optimizer;
  std::map<std::size_t, PowerSgdReference> references;
  int steps = 0;
};

class PowerSgd : public testing::Test {
 protected:
  void SetUp() override {
    if (size() == 1) GTEST_SKIP() << "a rank that is alone compresses nothing";
  }

  static std::vector<Tensor> some_weights() {
    return {zero_weight({20, 27}), zero_weight({20}), zero_weight({3, 4}), zero_weight({20, 27})};
  }
};

TEST_F(PowerSgd, FollowsThePaperAfterExactStepsWheneverTheFactorsLeave) {
  for (const std::size_t overlap : {std::size_t{0}, SIZE_MAX}) {
    OptimizerOptions options = low_rank(2, /*warm_up_steps=*/2);
    options.overlap_bytes = overlap;
    options.op = overlap == 0 ? Sum : Average;
    Compressing(some_weights(), options).train(5);
  }
}

TEST_F(PowerSgd, SendsTheLeftFactorDuringBackward) {
  OptimizerOptions options = low_rank(2);
  static int runs = 0;  // A name that comes again gets a number.
  options.name = "early_factor" + std::to_string(++runs);
  Compressing run({zero_weight({20, 27})}, options);
  run.train(1);
  run.backward(Compressing::once);
  // The name of a bucket that has left is in use.
  EXPECT_THROW(barrier({"grad.0#" + options.name}), Error);
  EXPECT_TRUE(close(run.weights[0].grad().cpu(), run.values(rank(), 0, 0).to(at::kFloat)));
  run.train(1);
}

TEST_F(PowerSgd, TakesAnyRankAndMatricesOfSeveralTiles) {
  Compressing({zero_weight({131, 2051})}, low_rank(1)).train(2);
  Compressing({zero_weight({230, 37}), zero_weight({40, 43}, at::kDouble)}, low_rank(7)).train(2);
}

TEST_F(PowerSgd, TakesConvolutionsInAnyLayoutAnd16BitTypes) {
  const Tensor kernel = zero_weight({24, 4, 3, 3});
  if (rank() > 0) kernel.set_data(kernel.contiguous(at::MemoryFormat::ChannelsLast));
  Compressing({kernel, zero_weight({30, 33}, at::kHalf), zero_weight({30, 33}, at::kBFloat16)},
              low_rank(3))
      .train(3);
  EXPECT_EQ(kernel.grad().strides(), kernel.strides());
}

TEST_F(PowerSgd, IsRightWhenRanksDifferInTheirPassesAndParameters) {
  Compressing run(some_weights(), low_rank(2));
  run.train(2);
  run.backward(Compressing::once);  // A batch that is dropped after its factors have left.
  for (int step = 0; step < 4; ++step) {
    run.weights[3].requires_grad_(step != 2);
    run.step([step](int r, std::size_t position) {
      return position == 3 && step == 2 ? 0 : (r + step + static_cast<int>(position)) % 3;
    });
  }
  run.train(1);
}

TEST_F(PowerSgd, KeepsTheErrorOfARankThatJoinsForLater) {
  Compressing run(some_weights(), low_rank(2));
  run.train(2);
  for (int step = 0; step < 2; ++step) run.step([](int r, std::size_t) { return r == 0 ? -1 : 1; });
  join();
  run.train(2);
}

TEST_F(PowerSgd, ForgetsAStepThatOverflows) {
  Compressing run({zero_weight({20, 27}), zero_weight({20}), zero_weight({30, 33}, at::kHalf)},
                  low_rank(2));
  run.train(2);
  for (const Tensor& weight : run.weights) {
    run.optimizer->zero_grad();
    for (const Tensor& each : run.weights) {
      const Tensor gradient = own(each.sizes()).to(each.scalar_type());
      if (rank() == 1 && each.is_same(weight))
        gradient.view(-1)[3].fill_(std::numeric_limits<double>::infinity());
      each.backward(gradient);
    }
    run.optimizer->synchronize();
    EXPECT_FALSE(weight.grad().isfinite().all().item<bool>());
    run.train(1);
  }
}

TEST_F(PowerSgd, GoesOnFromACheckpointThatOneRankHasSavedAlone) {
  Compressing run(some_weights(), low_rank(2, /*warm_up_steps=*/1));
  run.train(3);
  std::stringstream file;
  if (rank() == 0) torch::save(*run.optimizer, file);
  barrier();
  run.wrap();
  if (rank() == 0) {
    optim::SGD plain(some_weights(), 0.5);
    torch::load(plain, file);
    torch::load(*run.optimizer, file.seekg(0));
  }
  broadcast_optimizer_state(*run.optimizer);
  run.train(2);
}

TEST_F(PowerSgd, IsInTheCheckpointOfAWrapper) {
  const std::vector<Tensor> weights{zero_weight({20, 27})};
  optim::SGD sgd(weights, 0.01);
  DistributedOptimizer optimizer(sgd, low_rank(2));
  const auto step = [&](int seed) {
    optimizer.zero_grad();
    weights[0].backward(own({20, 27}, seed));
    optimizer.step();
    return weights[0].grad().clone();
  };
  step(0);
  std::stringstream file;
  torch::save(optimizer, file);
  const Tensor next = step(1);
  torch::load(optimizer, file);
  EXPECT_TRUE(close(step(1), next, 1e-4));
}

TEST_F(PowerSgd, NeedsTheSameOptionsOnAllRanks) {
  Distributed<optim::SGD> optimizer(some_weights(), 0.1, low_rank(rank() == 0 ? 1 : 2));
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"options"}, [&] { optimizer.step(); }));
}

TEST(PowerSgdOption, IsRefusedByNameWhereItCannotWork) {
  const Compression compression = Compression::power_sgd(2);
  optim::SGD sgd({zero_weight({20, 27})}, 0.1);
  for (const OptimizerOptions& options : {low_rank(0),
                                          low_rank(1, -1),
                                          {.op = Adasum, .compression = compression},
                                          {.compression = compression, .sharded = true}}) {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"power_sgd"},
                      [&] { const DistributedOptimizer optimizer(sgd, options); }));
  }
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"power_sgd"},
                    [&] { allreduce(own({20, 27}), {.compression = compression}); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"power_sgd"}, [&] {
    reducescatter(own({24, 27}).requires_grad_(), {.compression = compression});
  }));
  DistributedOptimizer optimizer(sgd, {.compression = compression});
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"elastic", "power_sgd"}, [&] {
    elastic::State state;
    state.add("optimizer", optimizer);
    state.commit();
  }));
}

}  // namespace
}  // namespace halay::test
