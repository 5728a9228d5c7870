// Replicas that part during training, and those that only seem to.

#include "support/text.h"
#include "tests/torch/training.h"

namespace halay::test {
namespace {

class Drifting : public testing::Test {
 protected:
  void SetUp() override {
    if (size() == 1) GTEST_SKIP() << "one rank cannot differ";
  }

  static void train(Net& net, auto& optimizer, int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      (net->loss(rank(), step) + net->loss(rank(), step, true)).backward();
      optimizer.step();
    }
  }

  static bool is_last() { return rank() == size() - 1; }
  std::string last = concat("rank ", size() - 1, " is up to");
};

TEST_F(Drifting, FromTheStartIsAnErrorUntilTheReplicasAgree) {
  Net net(is_last() ? 1 : 0);
  const Tensor before = net->a->bias.detach().clone();
  Distributed<optim::SGD> optimizer(net, 0.1);
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(fails(ErrorCode::Mismatch, {"\"conv.weight\"", last, "broadcast_parameters"},
                      [&] { train(net, optimizer, 1); }));
  }
  EXPECT_TRUE(close(net->a->bias.detach(), before));
  broadcast_parameters(net);
  train(net, optimizer, 3);
  check_replicas(net);
}

TEST_F(Drifting, IsAllowedIfAnyRankTurnsTheCheckOff) {
  Net net(rank());
  Distributed<optim::SGD> optimizer(net, 0.1, {.check_replicas = !is_last()});
  train(net, optimizer, 10);
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"6 of 6"}, [&] { check_replicas(net); }));
}

TEST_F(Drifting, ThroughALearningRateIsBlamedOnIt) {
  Net net(0);
  Distributed<optim::Adam> optimizer(net, 0.01);
  train(net, optimizer, 5);
  if (is_last()) optimizer.param_groups()[0].options().set_lr(0.005);
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {last, "learning rate", "0.005"},
                    [&] { train(net, optimizer, 30); }));
}

TEST_F(Drifting, IsFoundInWhicheverParameterItIs) {
  for (const auto& item : Net(0)->named_parameters()) {
    Net net(0);
    Distributed<optim::SGD> optimizer(net, 0);
    optimizer.step();
    if (is_last()) net->named_parameters()[item.key()].detach().add_(0.01);
    EXPECT_TRUE(fails(ErrorCode::Mismatch, {quote(item.key()), last, "only some ranks"}, [&] {
      // A GPU's sample counts only once it has arrived, which item() waits for.
      for (int step = 0; step < 10; ++step) optimizer.step(), net->offset[0].item();
    }));
  }
}

TEST_F(Drifting, ThroughTheInnerOptimizerIsFoundInBackward) {
  Net net(0);
  optim::SGD sgd(net->parameters(), 0.01);
  const DistributedOptimizer unused(sgd, net->named_parameters());
  train(net, sgd, 16);
  EXPECT_EQ(allreduce(1, {.op = Sum}), size());  // The sample of pass 16 arrives before this.
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"the replicas differ", "not the inner one"},
                    [&] { train(net, sgd, 1); }));
}

TEST_F(Drifting, IsNotSuspectedInLongAccumulation) {
  Net net(0);
  Distributed<optim::SGD> optimizer(net, 0.001);
  for (int pass = 0; pass < 20 + 50 * rank(); ++pass) net->loss(rank(), pass).backward();
  optimizer.step();
  check_replicas(net);
}

// As on a host whose CPU fuses a multiplication with an addition.
TEST_F(Drifting, ByRoundingInEachStepIsNoError) {
  for (const at::ScalarType type : {at::kFloat, at::kBFloat16}) {
    const Tensor weight = (values_of(0, {40}) / 7).to(type).requires_grad_();
    Distributed<optim::SGD> optimizer({weight}, 0.01);
    for (int step = 0; step < (type == at::kFloat ? 200 : 8); ++step) {
      const Tensor towards = values_of(rank(), {40}, step).to(type) * 100;
      weight.detach().copy_(weight.detach().nextafter(towards));
      optimizer.zero_grad();
      (weight * own({40}, step)).sum().backward();
      optimizer.step();
    }
    EXPECT_FALSE(allgather(weight.detach().unsqueeze(0)).diff(1, 0).eq(0).all().item<bool>());
  }
}

TEST_F(Drifting, AfterAJoinIsMendedWithTheOptimizersState) {
  Net net(0), twin(0);
  Distributed<optim::Adam> optimizer(net, 0.01);
  optim::Adam alone(twin->parameters(), 0.01);
  for (int epoch = 0; epoch < 3; ++epoch) {
    const auto steps_of = [&](int r) { return (r + epoch) % size() * 2; };
    for (int step = 0; step < steps_of(rank()); ++step) {
      optimizer.zero_grad();
      net->loss(rank(), step).backward();
      optimizer.step();
    }
    join();
    for (int step = 0; step < 2 * (size() - 1); ++step) {
      alone.zero_grad();
      for (int r = 0; r < size(); ++r) {
        if (step < steps_of(r)) (twin->loss(r, step) / size()).backward();
      }
      alone.step();
    }
    check_replicas(net);
    EXPECT_TRUE(close(net->conv->weight.detach(), twin->conv->weight.detach(), kTolerance));
  }
}

}  // namespace
}  // namespace halay::test
