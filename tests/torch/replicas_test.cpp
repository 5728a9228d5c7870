#include "tests/torch/training.h"

namespace halay::test {
namespace {

using Make = std::function<std::unique_ptr<optim::Optimizer>(const std::vector<Tensor>&)>;

template <typename Optimizer, typename Options>
Make maker(const Options& options) {
  return [=](const std::vector<Tensor>& all) {
    if (std::is_same_v<Optimizer, optim::LBFGS>) return std::make_unique<Optimizer>(all, options);
    const std::vector<optim::OptimizerParamGroup> groups{std::vector(all.begin(), all.begin() + 2),
                                                         std::vector(all.begin() + 2, all.end())};
    return std::make_unique<Optimizer>(groups, options);
  };
}

struct Trainee {
  Trainee(const Make& make, int steps, bool lowered) : optimizer(make(net->parameters())) {
    net->conv->weight.set_data(net->conv->weight.contiguous());  // LBFGS takes no other.
    net->conv->bias.set_requires_grad(false);
    if (lowered) optimizer->param_groups().back().options().set_lr(0.003);
    for (int batch = 0; batch < steps; ++batch) step(batch);
  }

  void step(int batch) {
    optimizer->step([&] {
      optimizer->zero_grad();
      Tensor loss = net->loss(0, batch);
      loss.backward();
      return loss;
    });
  }

  Net net{0};
  std::unique_ptr<optim::Optimizer> optimizer;
};

TEST(OptimizerState, BecomesTheRootsWithoutAStepForEveryOptimizer) {
  const int root = size() - 1;
  for (const Make& make :
       {maker<optim::SGD>(optim::SGDOptions(0.01)), maker<optim::SGD>(momentum_and_decay()),
        maker<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true)),
        maker<optim::AdamW>(optim::AdamWOptions(0.01).weight_decay(0.1)),
        maker<optim::Adagrad>(optim::AdagradOptions(0.01).lr_decay(0.1)),
        maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true)),
        maker<optim::LBFGS>(optim::LBFGSOptions(0.1).max_iter(2))}) {
    // A root that is fresh while the others are not, and the other way round.
    for (const int steps : {0, 2}) {
      Trainee unbroken(make, steps, true),
          ours(make, rank() == root ? steps : 1 - steps / 2, rank() == root);
      broadcast_parameters(*ours.net, root);
      broadcast_optimizer_state(*ours.optimizer, root);
      EXPECT_EQ(ours.optimizer->state().size(), unbroken.optimizer->state().size());
      ours.step(7);
      unbroken.step(7);
      for (const auto& item : unbroken.net->named_parameters()) {
        EXPECT_TRUE(
            close(ours.net->named_parameters()[item.key()].detach(), item.value().detach(), 1e-12))
            << item.key() << " after " << steps;
      }
    }
  }
}

TEST(OptimizerState, FollowsEachParametersDevice) {
  const std::vector<Tensor> weights{own({2}).requires_grad_(), own({2}).cpu().requires_grad_()};
  optim::SGD sgd(weights, optim::SGDOptions(1).momentum(0.5));
  for (const Tensor& weight : weights) weight.mutable_grad() = weight.detach().clone();
  sgd.step();
  broadcast_optimizer_state(sgd);
  for (const Tensor& weight : weights) {
    const auto& state =
        static_cast<optim::SGDParamState&>(*sgd.state().at(weight.unsafeGetTensorImpl()));
    EXPECT_TRUE(close(state.momentum_buffer(), values_of(0, {2}).to(weight.device())));
  }
}

TEST(OptimizerState, ThatCannotBeSharedIsAnErrorOnAllRanks) {
  struct Unsaved : optim::SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& /*archive*/) const override {
      throw std::runtime_error("no way");
    }
  };
  Unsaved unsaved({own({2})}, 1);
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"cannot be saved: no way"},
                    [&] { broadcast_optimizer_state(unsaved); }));
  if (size() == 1) return;
  optim::SGD sgd(std::vector<Tensor>(rank() == 0 ? 2 : 1, own({2})), 1);
  EXPECT_TRUE(fails(ErrorCode::Mismatch,
                    {"rank 0 has the optimizer torch::optim::SGD (groups of [2] parameters"},
                    [&] { broadcast_optimizer_state(sgd); }));
}

TEST(Replicas, ThatDifferInOneBitAreNamedWithTheirRanks) {
  Net net(0);
  net->offset += rank();
  if (rank() == 0) net->conv->weight.set_data(net->conv->weight.contiguous());
  check_replicas(net);
  if (size() == 1) return;
  if (rank() == size() - 1) {
    for (const Tensor& p : {net->a->bias, net->b->weight}) p.detach().copy_(p.nextafter(p + 1));
  }
  const std::string odd = "rank " + std::to_string(size() - 1) + " has";
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"2 of 6 parameters, first in \"a.bias\"", odd},
                    [&] { check_replicas(*net); }));
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"rank 0 has parameter count 2"}, [&] {
    check_replicas(rank() == 0 ? net->a->named_parameters() : net->named_parameters());
  }));
  if (rank() != size() - 1) check_replicas(*net);
  join();
}

}  // namespace
}  // namespace halay::test
