// Which gradients leave during backward, and what memory that takes.

#include "torch_ops/overlap.h"

#include <thread>

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using torch::Tensor;

// Backward reaches the parameters from the last to the first.
struct Chain {
  Chain(int length, std::int64_t count, const OptimizerOptions& options)
      : parameters(make_parameters(length, count)), sgd(parameters, 1), optimizer(sgd, options) {}

  static std::vector<Tensor> make_parameters(int length, std::int64_t count) {
    std::vector<Tensor> all(length);
    for (Tensor& each : all) each = torch::ones({count}, test_device()).requires_grad_();
    return all;
  }

  void backward() {
    optimizer.zero_grad();
    Tensor x = torch::full({1}, rank() + 1.0, test_device());
    for (const Tensor& each : parameters) x = x * each;
    x.sum().backward();
  }

  // An early average arrives in other memory, and a late one where the gradient lies.
  std::vector<bool> step_and_tell_which_left_early() {
    backward();
    std::vector<const void*> before;
    before.reserve(parameters.size());
    for (const Tensor& each : parameters) before.push_back(each.grad().const_data_ptr());
    optimizer.synchronize();
    std::vector<bool> early;
    for (const Tensor& each : parameters) {
      early.push_back(each.grad().const_data_ptr() != before[early.size()]);
      EXPECT_TRUE(each.grad().eq((size() + 1) / 2.0).all().item<bool>());
    }
    return early;
  }

  std::vector<Tensor> parameters;
  torch::optim::SGD sgd;
  DistributedOptimizer optimizer;
};

class Overlapping : public testing::Test {
 protected:
  void SetUp() override {
    if (size() == 1) GTEST_SKIP() << "a world of one sends nothing";
  }
};

TEST_F(Overlapping, SendsGradientsDuringABackwardThatLeavesItsCoreIdle) {
  if (runtime().cores() < 0.4) GTEST_SKIP() << "so small a share of a core is never idle";
  Chain chain(2, 1, {.name = "idle"});
  int looked = 0;
  chain.parameters.front().register_hook([&](const Tensor&) {
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"in flight"},
                      [] { allreduce_async(torch::ones({1}), {.name = "grad.1#idle"}); }));
    std::this_thread::sleep_for(200ms);
    ++looked;
  });
  for (int step = 0; step < 3; ++step) {
    chain.backward();
    chain.optimizer.synchronize();
  }
  EXPECT_EQ(looked, 3);
}

TEST_F(Overlapping, TakesSecondBuffersOnlyUpToTheLimit) {
  Chain chain(4, 100, {.overlap_bytes = 999});
  for (int step = 0; step < 3; ++step) {
    EXPECT_EQ(chain.step_and_tell_which_left_early(), (std::vector{false, false, true, true}));
  }
}

TEST_F(Overlapping, WaitsForThePassThatTheUserExpects) {
  Chain chain(1, 100, {.backward_passes_per_step = 2, .overlap_bytes = SIZE_MAX});
  for (int step = 0; step < 2; ++step) EXPECT_FALSE(chain.step_and_tell_which_left_early()[0]);
  chain.optimizer.set_backward_passes_per_step(1);
  EXPECT_TRUE(chain.step_and_tell_which_left_early()[0]);
  chain.optimizer = DistributedOptimizer(chain.sgd, {.backward_passes_per_step = 3});
  EXPECT_FALSE(chain.step_and_tell_which_left_early()[0]);
}

TEST_F(Overlapping, IsLimitedByDefaultOnlyOnTheCpusOfOneHost) {
  const bool limited = test_device().is_cpu() && local_size() == size();
  Chain chain(3, 5 << 20, {});  // 20 MiB each.
  EXPECT_EQ(chain.step_and_tell_which_left_early(), (std::vector{!limited, true, true}));
  Chain second(1, 13 << 20, {}), third(1, 1 << 20, {});
  EXPECT_EQ(second.step_and_tell_which_left_early(), std::vector{!limited});
  EXPECT_EQ(third.step_and_tell_which_left_early(), std::vector{true});
}

TEST_F(Overlapping, LateGradientsOfUsualLayersNeedNoCopy) {
  torch::nn::Conv2d conv(2, 3, 2);
  torch::nn::Linear linear(12, 2);
  conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
  const std::vector parameters{conv->weight, conv->bias, linear->weight, linear->bias};
  torch::optim::SGD sgd(parameters, 1);
  DistributedOptimizer optimizer(sgd, {.check_replicas = false, .overlap_bytes = 0});
  linear(conv(values_of(rank(), {4, 2, 3, 3}).cpu()).flatten(1)).sum().backward();

  struct Counter final : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void*, std::int64_t size, std::size_t, std::size_t,
                           c10::Device) override {
      if (size > 0) ++allocations;
    }
    bool memoryProfilingEnabled() const override { return true; }
    int allocations = 0;
  };
  const auto counter = std::make_shared<Counter>();
  const c10::DebugInfoGuard counting(c10::DebugInfoKind::PROFILER_STATE, counter);
  optimizer.synchronize();
  EXPECT_EQ(counter->allocations, 0);
  conv->bias.grad().clone();
  EXPECT_EQ(counter->allocations, 1);
}

TEST(Overlap, StopsWhileBackwardTakesTheCoresAndStartsAgain) {
  static detail::Overlap::Times times;
  const auto now = [] { return times; };
  const auto is_on_after = [](detail::Overlap& overlap, double busy_cores) {
    std::size_t reserved = 0;
    overlap.admits(0, /*on_cpu=*/true, reserved);
    times = {times.passed + 1, times.computed + busy_cores};
    overlap.on_synchronize();
    return overlap.is_on();
  };
  detail::Overlap two_cores(std::nullopt, 2, now), chosen(1000, 2, now),
      distant(std::nullopt, std::nullopt, now);
  EXPECT_TRUE(is_on_after(chosen, 2));
  EXPECT_TRUE(is_on_after(distant, 2));

  EXPECT_FALSE(is_on_after(two_cores, 2));
  std::size_t none = 0;
  EXPECT_FALSE(two_cores.admits(1, /*on_cpu=*/true, none));
  EXPECT_TRUE(two_cores.admits(SIZE_MAX, /*on_cpu=*/false, none));
  EXPECT_FALSE(is_on_after(two_cores, 1.7));
  EXPECT_TRUE(is_on_after(two_cores, 1));
}

}  // namespace
}  // namespace halay::test
