#pragma once

#include "tests/torch/fixture.h"

namespace halay::test {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

inline constexpr double kTolerance = 1e-9;  // In float64, so a wrong step cannot pass as rounding.

struct NetImpl : nn::Module {
  explicit NetImpl(int seed) {
    torch::manual_seed(seed);
    conv = register_module("conv", nn::Conv2d(2, 3, 2));
    a = register_module("a", nn::Linear(12, 2));
    b = register_module("b", nn::Linear(12, 2));
    offset = register_buffer("offset", torch::randn({12}));
    to(test_device(), at::kDouble);
    conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
  }

  /// The loss on rank `r`'s batch number `batch`.
  Tensor loss(int r, int batch, bool use_b = false) {
    const Tensor x = values_of(r, {4, 2, 3, 3}, batch).to(at::kDouble);
    const Tensor features = conv(x).tanh().flatten(1) + offset;
    return nn::functional::mse_loss((use_b ? b : a)(features),
                                    values_of(r, {4, 2}, batch).to(at::kDouble));
  }

  nn::Conv2d conv = nullptr;
  nn::Linear a = nullptr, b = nullptr;
  Tensor offset;
};
TORCH_MODULE(Net);

/// A rank's work between two steps. `backward` takes a loss of that rank.
using Backward = std::function<void(const Tensor&)>;
using Work = std::function<void(Net& net, int r, int step, const Backward& backward)>;

inline void plain_work(Net& net, int r, int step, const Backward& backward) {
  backward(net->loss(r, step));
}

inline optim::SGDOptions momentum_and_decay() {
  return optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.1);
}

// When gradients leave, which no result may depend on.
enum class Leaving { AsJudged, Late, Early, DifferentlyOnEachRank };

inline OptimizerOptions options_for(Leaving leaving) {
  if (leaving == Leaving::AsJudged) return {};
  if (leaving == Leaving::DifferentlyOnEachRank) return {.overlap_bytes = rank() * 200};
  return {.overlap_bytes = leaving == Leaving::Late ? 0 : SIZE_MAX};
}

// A model that trains across ranks, and its twin that does all ranks' work in this process.
class Training : public testing::TestWithParam<Leaving> {
 protected:
  Training() { broadcast_parameters(*net); }

  /// Wraps the optimizer anew, with these options and the test's time of leaving.
  void use(OptimizerOptions options) {
    options.overlap_bytes = options_for(GetParam()).overlap_bytes;
    optimizer = DistributedOptimizer(sgd, net->named_parameters(), options);
    divisor = options.op == Sum ? 1 : size();
  }

  void backward_on_both(const Work& work, int step) {
    work(net, rank(), step, [](const Tensor& loss) { loss.backward(); });
    for (int r = 0; r < size(); ++r) {
      work(twin, r, step, [this](const Tensor& loss) { (loss / divisor).backward(); });
    }
  }

  void zero_both(bool set_to_none = true) {
    optimizer.zero_grad(set_to_none);
    twin_sgd.zero_grad(set_to_none);
  }

  void step_both() {
    optimizer.step();
    twin_sgd.step();
  }

  void train(const Work& work, int steps = 4) {
    for (int step = 0; step < steps; ++step) {
      zero_both();
      backward_on_both(work, step);
      step_both();
    }
    expect_twins();
  }

  void expect_twins() {
    const auto theirs = twin->named_parameters();
    for (const auto& ours : net->named_parameters()) {
      const Tensor weights = ours.value().detach();
      EXPECT_TRUE(close(weights, theirs[ours.key()].detach(), tolerance)) << ours.key();
      EXPECT_TRUE(close(weights, broadcast(weights, 0))) << ours.key() << " differs between ranks";
      EXPECT_EQ(ours.value().grad().defined(), theirs[ours.key()].grad().defined()) << ours.key();
    }
    EXPECT_FALSE(net->conv->weight.equal(Net(0)->conv->weight)) << "nothing was learned";
  }

  int divisor = size();
  double tolerance = kTolerance;
  Net net{rank()};
  Net twin{0};
  optim::SGD sgd{net->parameters(), momentum_and_decay()};
  optim::SGD twin_sgd{twin->parameters(), momentum_and_decay()};
  DistributedOptimizer optimizer{sgd, net->named_parameters(), options_for(GetParam())};
};

}  // namespace halay::test
