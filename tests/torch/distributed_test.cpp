// halay::Distributed, which is the optimizer itself.

#include "tests/torch/training.h"

namespace halay::test {
namespace {

void step_on_own_batch(Net& net, optim::Optimizer& optimizer, int step) {
  optimizer.zero_grad();
  net->loss(rank(), step).backward();
  optimizer.step();
}

void step_on_all_batches(Net& twin, optim::Optimizer& optimizer, int step) {
  optimizer.zero_grad();
  for (int r = 0; r < size(); ++r) (twin->loss(r, step) / size()).backward();
  optimizer.step();
}

testing::AssertionResult agree(const Net& net, const Net& twin) {
  return close(net->a->weight.detach(), twin->a->weight.detach(), kTolerance);
}

TEST(DistributedAdam, TakesASchedulerAndResumesFromAPlainCheckpoint) {
  Net net(rank()), twin(0);
  broadcast_parameters(net);
  optim::Adam alone(twin->parameters(), 0.05);
  optim::StepLR twins_schedule(alone, 1, 0.5);
  std::stringstream checkpoint;
  {
    Distributed<optim::Adam> optimizer(net, 0.05);
    optim::StepLR schedule(optimizer, 1, 0.5);
    for (int step = 0; step < 3; ++step) {
      step_on_own_batch(net, optimizer, step);
      step_on_all_batches(twin, alone, step);
      schedule.step();
      twins_schedule.step();
    }
    torch::save(optimizer, checkpoint);
  }
  Distributed<optim::Adam> resumed(net);
  if (rank() == 0) {
    torch::load(resumed, checkpoint);
    resumed.param_groups()[0].options().set_lr(alone.param_groups()[0].options().get_lr());
  }
  broadcast_optimizer_state(resumed);
  step_on_own_batch(net, resumed, 3);
  step_on_all_batches(twin, alone, 3);
  EXPECT_TRUE(agree(net, twin));
}

TEST(DistributedSgd, IsMadeFromAnyFormOfParameters) {
  using Sgd = Distributed<optim::SGD>;
  const optim::SGDOptions sgd = momentum_and_decay();
  const std::vector<std::function<std::unique_ptr<Sgd>(Net&)>> forms{
      [&](Net& net) { return std::make_unique<Sgd>(*net, sgd); },
      [&](Net& net) { return std::make_unique<Sgd>(net.ptr(), sgd); },
      [&](Net& net) { return std::make_unique<Sgd>(net->parameters(), sgd); },
      [&](Net& net) {
        return std::make_unique<Sgd>(net->named_parameters(), sgd, OptimizerOptions{.name = "n"});
      },
      [&](Net& net) {
        return std::make_unique<Sgd>(
            std::vector<optim::OptimizerParamGroup>{net->conv->parameters(), net->a->parameters()},
            sgd);
      },
      [&](Net& net) { return std::make_unique<Sgd>(optim::SGD(net->parameters(), sgd)); },
      [&](Net& net) { return std::make_unique<Sgd>(optim::SGD(net->parameters(), sgd), net); }};
  for (const auto& make : forms) {
    Net net(0), twin(0);
    const std::unique_ptr<optim::Optimizer> optimizer = make(net);
    optim::SGD alone(twin->parameters(), sgd);
    for (int step = 0; step < 2; ++step) {
      step_on_own_batch(net, *optimizer, step);
      step_on_all_batches(twin, alone, step);
    }
    EXPECT_TRUE(agree(net, twin)) << "form " << &make - forms.data();
  }
}

TEST(DistributedLbfgs, AveragesItsClosure) {
  const Tensor weight = torch::zeros({3}, test_device()).requires_grad_();
  Distributed<optim::LBFGS> optimizer({weight},
                                      optim::LBFGSOptions().line_search_fn("strong_wolfe"));
  optimizer.step([&] {
    optimizer.zero_grad();
    Tensor loss = (weight - own({3})).square().sum();
    loss.backward();
    return loss;
  });
  EXPECT_TRUE(close(weight.detach(), sum_of({3}) / size(), 1e-4));
}

TEST(Numbers, AreReducedAndBroadcastInTheirOwnTypes) {
  const int last = size() - 1;
  EXPECT_EQ(allreduce(rank() + 0.5), size() / 2.0);
  EXPECT_EQ(allreduce(static_cast<float>(rank()), {.op = Max}), static_cast<float>(last));
  EXPECT_EQ(allreduce((1LL << 55) + rank(), {.op = Sum}), size() * (1LL << 55) + size() * last / 2);
  EXPECT_EQ(allreduce(-rank(), {.name = "least", .op = Min}), -last);
  EXPECT_TRUE(allreduce(rank() == last, {.op = Max}));
  EXPECT_EQ(broadcast(SIZE_MAX - rank(), last), SIZE_MAX - last);
  EXPECT_EQ(rank() == 0 ? broadcast(7, 0) : broadcast(torch::tensor(0, at::kInt), 0).item<int>(),
            7);
}

}  // namespace
}  // namespace halay::test
