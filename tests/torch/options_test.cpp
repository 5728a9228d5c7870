// The optimizer's options, and training with ranks that join.

#include "tests/torch/training.h"

namespace halay::test {
namespace {

TEST_P(Training, IsTheSameWithGroupsPassesAndPredivide) {
  const Work uneven = [](Net& model, int r, int step, const Backward& backward) {
    for (int pass = 0; pass < 1 + (step + r) % 3; ++pass)
      backward(model->loss(r, step + pass, r == 1));
  };
  // A group with `b` is complete on no rank but 1.
  for (const OptimizerOptions& options :
       {OptimizerOptions{.backward_passes_per_step = 2},
        {.gradient_predivide_factor = 8},
        {.num_groups = 2},
        {.num_groups = 99},
        {.groups = {{net->a->bias, net->conv->weight}, {net->b->weight, net->conv->bias}}}}) {
    use(options);
    train(uneven, 3);
  }
}

TEST_P(Training, SumsEachGradientOnceHoweverItIsCarriedOn) {
  use({.op = Sum});
  train(plain_work, 2);
  zero_both();
  for (int step = 0; step < 3; ++step) {
    backward_on_both(
        [](Net& model, int r, int s, const Backward& backward) {
          if (s == 0 || r == 0) backward(model->loss(r, s) / 100);
        },
        step);
    for (int times = 0; times < step; ++times) optimizer.synchronize();
    step_both();
  }
  expect_twins();
}

TEST_P(Training, TellsEditsOfASumFromARanksOwnGradients) {
  use({.op = Sum});
  Tensor& gradient = net->a->bias.mutable_grad();
  const auto values = [](int seed) { return own({2}, seed).to(at::kDouble); };
  const auto sum = [](int seed) { return sum_of({2}, seed).to(at::kDouble); };
  gradient = values(1);
  optimizer.synchronize();
  gradient = gradient * 2;
  optimizer.step();
  EXPECT_TRUE(close(gradient, sum(1) * 2, kTolerance));
  gradient.copy_(values(2));
  optimizer.step();
  EXPECT_TRUE(close(gradient, sum(2), kTolerance));
  optimizer.step();
  EXPECT_TRUE(close(gradient, sum(2), kTolerance));
  gradient.mul_(0.5);
  net->a->bias.backward(values(3));
  optimizer.step();
  EXPECT_TRUE(close(gradient, sum(2) / 2 + sum(3), kTolerance));
}

TEST_P(Training, KeepsACarriedGradientWholeWhileARankHasJoined) {
  if (size() == 1) GTEST_SKIP() << "needs a rank that goes on";
  for (const ReduceOp op : {Average, Sum}) {
    use({.op = op});
    optimizer.zero_grad();
    const Tensor once = (sum_of({2}) - values_of(0, {2})).to(at::kDouble) / divisor;
    for (int times = 1; times < 4 && rank() > 0; ++times) {
      net->a->bias.backward(own({2}).to(at::kDouble));
      optimizer.synchronize();
      EXPECT_TRUE(close(net->a->bias.grad(), once * times, kTolerance));
    }
    join();
  }
}

TEST_P(Training, PredividesSoThatASumStaysFinite) {
  if (size() == 1) GTEST_SKIP() << "a world of one adds nothing";
  use({.gradient_predivide_factor = 8});
  const Tensor huge = torch::full_like(net->a->bias, 1.7e308).detach();
  net->a->bias.backward(huge);
  optimizer.synchronize();
  EXPECT_TRUE(close(net->a->bias.grad(), huge, kTolerance));
}

TEST_P(Training, RoundsGradientsToTheCompressedType) {
  for (const auto& [compression, type] :
       {std::pair(Compression::Fp16, at::kHalf), {Compression::Bf16, at::kBFloat16}}) {
    use({.compression = compression});
    zero_both();
    backward_on_both([](Net& model, int r, int,
                        const Backward& backward) { backward(model->loss(r, 0, r == 1)); },
                     0);
    optimizer.synchronize();
    for (const auto& item : twin->named_parameters()) {
      if (!item.value().grad().defined()) continue;
      const Tensor gradient = net->named_parameters()[item.key()].grad();
      EXPECT_TRUE(close(gradient, item.value().grad(), type == at::kHalf ? 4e-3 : 3e-2));
      EXPECT_EQ(gradient.to(type).to(at::kDouble).equal(gradient), size() > 1);
      EXPECT_TRUE(close(gradient, broadcast(gradient, 0)));
    }
  }
}

TEST_P(Training, AveragesSparseGradients) {
  for (const bool as_dense : {false, true}) {
    const Tensor table = values_of(0, {9, 2}).to(at::kDouble).requires_grad_();
    const Tensor twin_table = table.detach().clone().requires_grad_();
    optim::SGD plain({table}, 0.1), twin_plain({twin_table}, 0.1);
    DistributedOptimizer wrapped(plain, {.sparse_as_dense = as_dense,
                                         .overlap_bytes = options_for(GetParam()).overlap_bytes});
    for (int step = 0; step < 4; ++step) {
      // In step 1 rank 0 has no gradient, and in step 2 a dense one.
      const auto backward = [&](const Tensor& weights, int r, double divisor) {
        const Tensor rows = values_of(r, {3}, step).abs().to(at::kLong);
        const bool sparse = weights.is_same(table) && (step != 2 || r != 0);
        if (step != 1 || r != 0)
          (torch::embedding(weights, rows, -1, false, sparse).square().sum() / divisor).backward();
      };
      wrapped.zero_grad();
      twin_plain.zero_grad();
      backward(table, rank(), 1);
      for (int r = 0; r < size(); ++r) backward(twin_table, r, size());
      wrapped.step();
      twin_plain.step();
      EXPECT_TRUE(close(table.detach(), twin_table.detach(), kTolerance)) << step;
      EXPECT_TRUE(size() == 1 || table.grad().is_sparse() == (step != 2)) << step;
    }
    for (int times = 0; times < 4; ++times) wrapped.synchronize();
    EXPECT_LE(table.grad()._nnz(), 9 * size());
  }
}

TEST_P(Training, AveragesWithinAProcessSetWhileOtherRanksStepAlone) {
  if (size() < 3) GTEST_SKIP() << "needs a subset of two";
  const ProcessSet set = add_process_set({1, 2});
  use({.process_set = set});
  for (int step = 0; step < 3; ++step) {
    zero_both();
    net->loss(rank(), step).backward();
    (set.included() ? (twin->loss(1, step) + twin->loss(2, step)) / 2 : twin->loss(rank(), step))
        .backward();
    step_both();
  }
  EXPECT_TRUE(close(net->conv->weight.detach(), twin->conv->weight.detach(), kTolerance));
  remove_process_set(set);
  net->loss(rank(), 0).backward();
  EXPECT_TRUE(!set.included() ||
              fails(ErrorCode::InvalidArgument, {"removed"}, [&] { optimizer.step(); }));
}

TEST_P(Training, CombinesTheRanksStepsByAdasum) {
  use({.op = Adasum});
  for (int step = 0; step < 3; ++step) {
    zero_both();
    net->loss(rank(), step).backward();
    twin->loss(rank(), step).backward();
    const torch::NoGradGuard no_grad;
    std::vector<Tensor> before = twin->parameters();
    for (Tensor& each : before) each = each.clone();
    step_both();
    for (std::size_t i = 0; i < before.size(); ++i) {
      const Tensor ours = net->parameters()[i], theirs = twin->parameters()[i];
      EXPECT_TRUE(
          close(ours, before[i] + allreduce(theirs - before[i], {.op = Adasum}), kTolerance));
      theirs.copy_(ours);
    }
  }
  expect_twins();
  EXPECT_TRUE(net->b->weight.equal(Net(0)->b->weight));
}

TEST_P(Training, GoesOnAfterAJoinWithTheLastRanksWeightsAndState) {
  const auto steps_of = [](int r) { return std::array{3, 7, 5, 0}.at(r % 4); };
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (int step = 0; step < steps_of(size() == 1 ? 0 : 1); ++step) {
      twin_sgd.zero_grad();
      for (int r = 0; r < size(); ++r) {
        if (step < steps_of(r)) (twin->loss(r, step) / size()).backward();
      }
      twin_sgd.step();
      if (step >= steps_of(rank())) continue;
      optimizer.zero_grad();
      net->loss(rank(), step).backward();
      optimizer.step();
    }
    // As with the micro-batches that are left over. They count for nothing, even if they have left.
    optimizer.zero_grad();
    if (epoch == 0) net->loss(rank(), 20).backward();
    const int last = join();
    EXPECT_EQ(last, size() == 1 ? 0 : 1);
    broadcast_parameters(*net, last);
    broadcast_optimizer_state(optimizer, last);
  }
  train(plain_work, 1);
}

TEST_P(Training, KeepsTiedWeightsTied) {
  net->b->weight = net->a->weight;
  twin->b->weight = twin->a->weight;
  // Listed twice, as parameters() lists those of a model that ties them.
  sgd.param_groups()[0].params().push_back(net->a->weight);
  twin_sgd.param_groups()[0].params().push_back(twin->a->weight);
  const Work both = [](Net& model, int r, int step, const Backward& backward) {
    backward(model->loss(r, step) + model->loss(r, step + 9, /*use_b=*/true) * r);
  };
  train(both);
  broadcast_optimizer_state(optimizer);
  train(both);
}

TEST(OptimizerOptions, ThatMakeNoSenseOrDifferAreRefused) {
  const Tensor weight = own({2}).zero_().requires_grad_();
  optim::SGD sgd({weight}, 1);
  const auto refused = [&](const OptimizerOptions& options, std::string_view reason) {
    return fails(ErrorCode::InvalidArgument, {reason}, [&] { DistributedOptimizer(sgd, options); });
  };
  EXPECT_TRUE(refused({.op = Max}, "Average, Sum or Adasum"));
  EXPECT_TRUE(refused({.backward_passes_per_step = 0}, "at least 1"));
  EXPECT_TRUE(refused({.gradient_predivide_factor = 0}, "positive"));
  EXPECT_TRUE(refused({.op = Sum, .gradient_predivide_factor = 2}, "only an Average"));
  EXPECT_TRUE(refused({.num_groups = -1}, "negative"));
  EXPECT_TRUE(refused({.groups = {{weight}, {weight}}}, "listed twice"));
  if (size() == 1) return;
  DistributedOptimizer first(sgd, {.op = rank() == 0 ? Sum : Average});
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"differ in their options"}, [&] { first.step(); }));
  const DistributedOptimizer second(sgd, {.compression = Compression::Fp16});
  EXPECT_TRUE(
      fails(ErrorCode::InvalidUsage, {"a later DistributedOptimizer"}, [&] { first.step(); }));
}

}  // namespace
}  // namespace halay::test
