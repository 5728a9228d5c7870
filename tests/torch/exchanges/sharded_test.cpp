// The sharded update, against the plain optimizer in one process.

#include "tests/torch/training.h"

namespace halay::test {
namespace {

using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Net&)>;

template <typename Optimizer, typename Options>
MakeOptimizer maker(const Options& options) {
  return [options](const Net& net) {
    // Adagrad has state only for the parameters that its constructor gets.
    const std::vector<optim::OptimizerParamGroup> groups{
        net->a->parameters(), net->conv->parameters(), net->b->parameters()};
    auto optimizer = std::make_unique<Optimizer>(groups, options);
    optimizer->param_groups()[1].options().set_lr(0.003);
    return optimizer;
  };
}

MakeOptimizer adamw() {
  return maker<optim::AdamW>(optim::AdamWOptions(0.01));
}

std::string checkpoint_of(const auto& optimizer) {
  std::ostringstream out;
  torch::save(optimizer, out);
  return out.str();
}

void load(auto& optimizer, const std::string& checkpoint) {
  std::istringstream in(checkpoint);
  torch::load(optimizer, in);
}

struct Twins {
  Twins(const MakeOptimizer& make, Leaving leaving)
      : inner(make(net)), plain(make(twin)), optimizer(*inner, net->named_parameters(), [&] {
          OptimizerOptions options = options_for(leaving);
          options.sharded = true;
          return options;
        }()) {}

  // Some steps use `b` on one rank, some have two passes, and some clip.
  void train(int steps) {
    for (const int last = step + steps; step < last; ++step) {
      optimizer.zero_grad();
      plain->zero_grad();
      for (int pass = 0; pass < (step % 5 == 3 ? 2 : 1); ++pass) {
        for (int r = 0; r < size(); ++r) {
          const bool use_b = step % 3 == 1 && r == size() - 1;
          if (r == rank()) net->loss(r, step + pass, use_b).backward();
          (twin->loss(r, step + pass, use_b) / size()).backward();
        }
      }
      if (step % 7 == 5) {
        optimizer.synchronize();
        EXPECT_NEAR(nn::utils::clip_grad_norm_(net->parameters(), 0.5),
                    nn::utils::clip_grad_norm_(twin->parameters(), 0.5), kTolerance);
        optimizer.step_without_synchronize();
      } else {
        optimizer.step();
      }
      plain->step();
    }
    const auto theirs = twin->named_parameters();
    for (const auto& ours : net->named_parameters()) {
      const Tensor weights = ours.value().detach();
      EXPECT_TRUE(close(weights, theirs[ours.key()].detach(), kTolerance)) << ours.key();
      EXPECT_TRUE(close(weights, broadcast(weights, 0))) << ours.key();
    }
  }

  Net net{0}, twin{0};
  std::unique_ptr<optim::Optimizer> inner, plain;
  DistributedOptimizer optimizer;
  int step = 0;
};

class Sharded : public testing::TestWithParam<Leaving> {};
INSTANTIATE_TEST_SUITE_P(, Sharded,
                         testing::Values(Leaving::Late, Leaving::Early,
                                         Leaving::DifferentlyOnEachRank));

TEST_P(Sharded, TrainsAndSavesAsThePlainOptimizer) {
  for (const MakeOptimizer& make :
       {maker<optim::SGD>(momentum_and_decay().dampening(0.2)), adamw(),
        maker<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true).weight_decay(0.1)),
        maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true)),
        maker<optim::Adagrad>(optim::AdagradOptions(0.05).initial_accumulator_value(0.1))}) {
    Twins twins(make, GetParam());
    twins.train(4);
    // The twin goes on from what one rank has saved alone, and then the reverse.
    if (rank() == size() - 1) load(*twins.plain, checkpoint_of(*twins.inner));
    twins.train(3);
    load(*twins.inner, checkpoint_of(*twins.plain));
    twins.train(2);
  }
}

TEST_P(Sharded, GoesOnWhileRanksHaveJoined) {
  Twins twins(adamw(), GetParam());
  twins.train(3);
  for (int step = 0; step < size() - 1; ++step) {
    twins.plain->zero_grad();
    for (int r = step + 1; r < size(); ++r) (twins.twin->loss(r, step) / size()).backward();
    twins.plain->step();
    if (step >= rank()) continue;
    twins.optimizer.zero_grad();
    twins.net->loss(rank(), step).backward();
    twins.optimizer.step();
  }
  join();
  twins.train(3);
}

TEST(ShardedAdam, IsWholeAgainOnceItIsWrappedWithoutSharding) {
  Twins twins(adamw(), Leaving::Late);
  twins.train(3);
  twins.optimizer = DistributedOptimizer(*twins.inner, twins.net->named_parameters());
  twins.train(3);
}

TEST(ShardedAdam, KeepsOneShareOfTheStateAndTakesAScheduler) {
  const Tensor weight = torch::zeros({301, 100}, test_device()).requires_grad_();
  Distributed<optim::Adam> optimizer(std::vector{weight}, optim::AdamOptions(1),
                                     OptimizerOptions{.sharded = true});
  optim::StepLR schedule(optimizer, 1, 0.5);
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    (weight.sum() * (rank() + 1)).backward();
    optimizer.step();
    schedule.step();
  }
  const Tensor values = weight.detach().cpu();
  EXPECT_TRUE(close(values, torch::full_like(values, -2.5), 1e-5));
  const auto& state = static_cast<optim::AdamParamState&>(*optimizer.state().begin()->second);
  EXPECT_NEAR(state.exp_avg().storage().nbytes(), weight.nbytes() / static_cast<double>(size()),
              200);

  optim::Adam plain(std::vector{weight});
  load(plain, checkpoint_of(optimizer));
  const auto& loaded = static_cast<optim::AdamParamState&>(*plain.state().begin()->second);
  EXPECT_EQ(loaded.step(), 3);
  EXPECT_EQ(loaded.exp_avg().device(), weight.device());
  const double moment = (size() + 1) / 2.0 * (1 - 0.9 * 0.9 * 0.9);
  EXPECT_TRUE(close(loaded.exp_avg().cpu(), torch::full_like(values, moment), 1e-5));
}

TEST(ShardedOptimizer, RefusesWhatItCannotShard) {
  const Net net(0);
  optim::LBFGS lbfgs(net->parameters());
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"LBFGS cannot be sharded"}, [&] {
    DistributedOptimizer(lbfgs, net->named_parameters(), {.sharded = true});
  }));
  optim::SGD sgd(net->parameters(), 0.1);
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"Adasum cannot be sharded"}, [&] {
    DistributedOptimizer(sgd, net->named_parameters(), {.op = Adasum, .sharded = true});
  }));
}

}  // namespace
}  // namespace halay::test
