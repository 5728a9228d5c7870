// Which gradients leave during backward, and what memory that takes.

#include "torch_ops/optimizer/exchange/overlap_policy.h"

#include <thread>

#include "support/text.h"
#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using torch::Tensor;

// Backward reaches the parameters from the last to the first. Each has a bucket of its own.
struct Chain {
  static OptimizerOptions with_groups(OptimizerOptions options, const std::string& name,
                                      int groups) {
    options.name = name;
    options.num_groups = groups;
    return options;
  }

  Chain(int length, std::int64_t count, OptimizerOptions options)
      : name("chain" + std::to_string(++made)),
        parameters(make_parameters(length, count)),
        optimizer(parameters, 1, with_groups(std::move(options), name, length)) {
    backward();
    optimizer.synchronize();  // Which lays the buckets out.
  }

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

  // The name of a bucket that has left is in use. All ranks must get the same answer.
  bool has_left(std::size_t position) const try {
    barrier({concat("grad.", position, '#', name)});
    return false;
  } catch (const Error& error) {
    EXPECT_TRUE(mentions(error.what(), {"in flight"}));
    return true;
  }

  std::vector<bool> step_and_tell_which_left_early() {
    backward();
    std::vector<bool> early;
    std::vector<const void*> before;
    for (const Tensor& each : parameters) {
      early.push_back(has_left(early.size()));
      before.push_back(each.grad().const_data_ptr());
    }
    optimizer.synchronize();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      EXPECT_EQ(parameters[i].grad().const_data_ptr(), before[i]);
      EXPECT_TRUE(
          close(parameters[i].grad(), torch::full_like(parameters[i], (size() + 1) / 2.0), 1e-6));
    }
    return early;
  }

  static inline int made = 0;
  std::string name;
  std::vector<Tensor> parameters;
  Distributed<torch::optim::SGD> optimizer;
};

class Overlapping : public testing::Test {
 protected:
  void SetUp() override {
    if (size() == 1) GTEST_SKIP() << "a world of one sends nothing";
  }
};

TEST_F(Overlapping, SendsGradientsDuringABackwardThatLeavesItsCoreIdle) {
  if (runtime().cores() < 0.4) GTEST_SKIP() << "so small a share of a core is never idle";
  Chain chain(2, 1, {});
  std::vector<bool> left;
  chain.parameters.front().register_hook([&](const Tensor&) {
    left.push_back(chain.has_left(1));
    std::this_thread::sleep_for(200ms);
  });
  for (int step = 0; step < 3; ++step) {
    chain.backward();
    chain.optimizer.synchronize();
  }
  EXPECT_TRUE(left.at(1) && left.at(2));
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
}

TEST_F(Overlapping, IsNotLimitedByDefaultOnGpusOrBetweenHosts) {
  if (test_device().is_cpu() && local_size() == size()) GTEST_SKIP() << "see the tests of Overlap";
  Chain chain(3, 5 << 20, {});  // 20 MiB each.
  EXPECT_EQ(chain.step_and_tell_which_left_early(), (std::vector{true, true, true}));
}

TEST_F(Overlapping, LateGradientsOfUsualLayersNeedNoCopy) {
  torch::nn::Conv2d conv(2, 3, 2);
  torch::nn::Linear linear(12, 2);
  conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
  const std::vector parameters{conv->weight, conv->bias, linear->weight, linear->bias};
  torch::optim::SGD sgd(parameters, 1);
  DistributedOptimizer optimizer(sgd, {.check_replicas = false, .overlap_bytes = 0});
  for (int step = 0; step < 4; ++step) {
    optimizer.step();
    optimizer.zero_grad();
    linear(conv(values_of(rank(), {4, 2, 3, 3}).cpu()).flatten(1)).sum().backward();
  }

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
  static detail::OverlapPolicy::Times times;
  const auto now = [] { return times; };
  const auto is_on_after = [](detail::OverlapPolicy& overlap, double busy_cores) {
    overlap.note_gradient();
    times = {times.passed + 1, times.computed + busy_cores};
    return overlap.has_idle_cores();
  };
  detail::OverlapPolicy two_cores(std::nullopt, 2, now), chosen(1000, 2, now),
      distant(std::nullopt, std::nullopt, now);
  EXPECT_TRUE(is_on_after(chosen, 2));
  EXPECT_TRUE(is_on_after(distant, 2));

  EXPECT_FALSE(is_on_after(two_cores, 2));
  EXPECT_FALSE(is_on_after(two_cores, 1.7));
  EXPECT_TRUE(is_on_after(two_cores, 1));
}

TEST(Overlap, OfAllOptimizersOnOneHostSharesABudget) {
  const detail::OverlapPolicy second(std::nullopt, 2), distant(std::nullopt, std::nullopt);
  {
    detail::OverlapPolicy first(std::nullopt, 2);
    first.reserve(40 << 20);
    EXPECT_EQ(first.budget(), 48 << 20);
    EXPECT_EQ(second.budget(), 8 << 20);
    EXPECT_EQ(distant.budget(), SIZE_MAX);
  }
  EXPECT_EQ(second.budget(), 48 << 20);
}

}  // namespace
}  // namespace halay::test
