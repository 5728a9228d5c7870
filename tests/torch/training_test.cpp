// Training across ranks equals one process on the joint batch.

#include "tests/torch/training.h"

namespace halay::test {

INSTANTIATE_TEST_SUITE_P(Gradients, Training,
                         testing::Values(Leaving::AsJudged, Leaving::Late, Leaving::Early,
                                         Leaving::DifferentlyOnEachRank));

namespace {

TEST_P(Training, EqualsOneProcessOnTheJointBatch) {
  optim::StepLR schedule(sgd, 3, 0.5), twin_schedule(twin_sgd, 3, 0.5);
  const auto loss_on = [](Net& model, const Tensor& x, const Tensor& y) {
    const Tensor features = model->conv(x.to(at::kDouble)).tanh().flatten(1) + model->offset;
    return nn::functional::mse_loss(model->a(features) * model->b(features), y.to(at::kDouble));
  };
  for (int step = 0; step < 10; ++step) {
    const Tensor x = values_of_all({4, 2, 3, 3}, step), y = values_of_all({4, 2}, step);
    zero_both(/*set_to_none=*/step % 3 != 0);
    loss_on(net, x[rank()], y[rank()]).backward();
    loss_on(twin, x.flatten(0, 1), y.flatten(0, 1)).backward();
    step_both();
    schedule.step();
    twin_schedule.step();
  }
  expect_twins();
  EXPECT_TRUE(net->conv->weight.grad().is_contiguous(at::MemoryFormat::ChannelsLast));
}

TEST_P(Training, LeavesAParameterThatNoRankUsedAlone) {
  const Tensor before = net->b->weight.clone();
  train(plain_work);
  EXPECT_TRUE(net->b->weight.equal(before));
  EXPECT_FALSE(net->b->weight.grad().defined());
  EXPECT_EQ(sgd.state().count(net->b->weight.unsafeGetTensorImpl()), 0);
}

TEST_P(Training, LetsRanksTakeDifferentBranchesOrSkipBackward) {
  train(
      [](Net& model, int r, int step, const Backward& backward) {
        if (r != step - 1) backward(model->loss(r, step, /*use_b=*/(r + step) % 2 == 1));
      },
      6);
}

TEST_P(Training, AccumulatesAnyNumberOfPassesOnEachRank) {
  const auto passes = [](int r, int step) { return step < 3 ? 3 : 1 + (r + step) % 3; };
  train(
      [&](Net& model, int r, int step, const Backward& backward) {
        for (int pass = 0; pass < passes(r, step); ++pass) {
          backward(model->loss(r, step * 10 + pass, /*use_b=*/pass == r));
        }
      },
      7);
}

TEST_P(Training, CarriesGradientsThatAreNotCleared) {
  for (int step = 0; step < 3; ++step) {
    backward_on_both(plain_work, step);
    optimizer.synchronize();
    backward_on_both(
        [](Net& model, int r, int s, const Backward& backward) {
          if (r == 0) backward(model->loss(r, s + 10));
        },
        step);
    step_both();
  }
  expect_twins();
}

TEST_P(Training, DiscardsGradientsThatAreOnTheirWay) {
  for (int step = 0; step < 6; ++step) {
    // As when another model's backward reaches this one, here not even on every rank.
    if (step < 3 || rank() == 0) net->loss(rank(), 50, /*use_b=*/step == 0).backward();
    if (step % 3 == 2) {
      net->zero_grad();
      twin->zero_grad();
    } else {
      zero_both(/*set_to_none=*/step % 3 == 0);
    }
    backward_on_both(plain_work, step);
    step_both();
  }
  expect_twins();
}

// The runtime's thread would race with this one to give up the shared memory.
TEST_P(Training, LeavesADiscardedGradientAsItIs) {
  train(plain_work, 1);
  if (rank() == 0) {
    optimizer.zero_grad();
    net->loss(0, 0).backward();
  }
  const Tensor held = net->a->weight.grad(), values = held.clone();
  train(plain_work);
  EXPECT_TRUE(held.equal(values));
}

TEST_P(Training, ClipsTheAverageAfterSynchronize) {
  for (int step = 0; step < 3; ++step) {
    zero_both();
    backward_on_both(plain_work, step);
    const Tensor held = net->a->weight.grad();
    // Reading is no edit, not even through a writable pointer.
    EXPECT_NE(held.data_ptr(), nullptr);
    EXPECT_GT(held.norm().item<double>(), 0);
    optimizer.synchronize();
    EXPECT_TRUE(close(held, twin->a->weight.grad(), kTolerance));
    nn::utils::clip_grad_norm_(net->parameters(), 0.1);
    nn::utils::clip_grad_norm_(twin->parameters(), 0.1);
    step_both();
  }
  expect_twins();

  // Were anything averaged again, this difference between the ranks would vanish.
  optimizer.zero_grad();
  net->loss(rank(), 0).backward();
  optimizer.synchronize();
  net->a->bias.mutable_grad().fill_(rank());
  optimizer.step();
  EXPECT_TRUE(net->a->bias.grad().eq(rank()).all().item<bool>());
}

TEST_P(Training, AveragesGradientsThatNoHookHasSeen) {
  for (int step = 0; step < 6; ++step) {
    const Tensor own = torch::autograd::grad({net->loss(rank(), step)}, {net->conv->weight})[0];
    Tensor& gradient = net->conv->weight.mutable_grad();
    if (step % 2 == 0) {
      gradient = own;
    } else {
      gradient.copy_(own);
    }
    twin_sgd.zero_grad();
    for (int r = 0; r < size(); ++r) {
      (twin->loss(r, step) / size())
          .backward({}, std::nullopt, false, std::vector{twin->conv->weight});
    }
    if (step != 4) optimizer.synchronize();
    if (step == 3) continue;  // Skipped, and the next step has no synchronize() of its own.
    if (step < 3) {
      sgd.step();
    } else {
      optimizer.step();
    }
    twin_sgd.step();
  }
  expect_twins();
}

TEST_P(Training, ThrowsOnEveryRankIfOneEditsAGradientEarly) {
  if (size() == 1) GTEST_SKIP() << "in a world of one, the gradient is final at once";
  const std::vector<std::function<void()>> edits{
      [&] { nn::utils::clip_grad_norm_(net->parameters(), 1e-3); },
      [&] { nn::utils::clip_grad_value_(net->a->weight, 1e-6); },
      [&] { net->conv->weight.mutable_grad().mul_(2); },
      [&] { net->a->bias.mutable_grad() = net->a->bias.grad() + 1; },
      [&] { net->a->bias.mutable_grad().reset(); },
      [&] {
        net->a->bias.grad().data().add_(1);
        net->loss(rank(), 1).backward();
      },
  };
  for (const auto& edit : edits) {
    optimizer.zero_grad();
    net->loss(rank(), 0).backward();
    if (rank() == size() - 1) edit();
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"grad.", "was edited", "synchronize()"},
                      [&] { optimizer.step(); }));
  }
  train(plain_work);
}

TEST_P(Training, SurvivesASkippedStepAndABackwardThatThrows) {
  (net->loss(rank(), 0) * (rank() == 0 ? INFINITY : 1)).backward();
  optimizer.synchronize();
  EXPECT_FALSE(net->a->bias.grad().isfinite().any().item<bool>());

  optimizer.zero_grad();
  const unsigned hook =
      net->conv->weight.register_hook([](const Tensor&) { throw std::range_error("no"); });
  if (rank() == 0) {
    EXPECT_THROW(net->loss(0, 0).backward(), std::range_error);
  }
  net->conv->weight.remove_hook(hook);
  train(plain_work);
}

TEST_P(Training, FollowsParametersThatAreFrozenUnfrozenOrAdded) {
  Net model(0);
  for (Net each : {model, twin}) each->conv->weight.requires_grad_(false);
  optim::Adam adam(model->conv->parameters(), 0.01), twin_adam(twin->conv->parameters(), 0.01);
  DistributedOptimizer distributed(adam, options_for(GetParam()));
  net = model;
  for (int step = 0; step < 6; ++step) {
    for (Net each : {model, twin}) {
      each->zero_grad();
      each->conv->weight.requires_grad_(step >= 1);
      each->conv->bias.requires_grad_(step != 2);
    }
    if (step == 3) {
      adam.add_param_group(optim::OptimizerParamGroup(model->a->parameters()));
      twin_adam.add_param_group(optim::OptimizerParamGroup(twin->a->parameters()));
    }
    backward_on_both(plain_work, step);
    distributed.step();
    twin_adam.step();
  }
  expect_twins();
}

TEST_P(Training, WorksWithSeveralOptimizersThatShareNamesAndParameters) {
  Net second(0);
  optim::SGD second_sgd(second->parameters(), momentum_and_decay());
  optim::SGD head(net->a->parameters(), 0.01), twin_head(twin->a->parameters(), 0.01);
  DistributedOptimizer second_optimizer(second_sgd, second->named_parameters(),
                                        options_for(GetParam()));
  DistributedOptimizer head_optimizer(head, net->a->named_parameters());
  for (int step = 0; step < 3; ++step) {
    zero_both();
    second_optimizer.zero_grad();
    second->loss(rank(), step + 20).backward();
    backward_on_both(plain_work, step);
    step_both();
    head_optimizer.step();
    twin_head.step();
    second_optimizer.step();
  }
  expect_twins();
  EXPECT_TRUE(close(second->a->weight.detach(), broadcast(second->a->weight.detach(), 0)));
}

TEST_P(Training, AveragesTheLossOfAClosure) {
  // LibTorch's LBFGS cannot take channels_last.
  for (Net each : {net, twin}) each->conv->weight.set_data(each->conv->weight.contiguous());
  const auto options = optim::LBFGSOptions(1).max_iter(3).line_search_fn("strong_wolfe");
  optim::LBFGS lbfgs(net->parameters(), options), twin_lbfgs(twin->parameters(), options);
  DistributedOptimizer distributed(lbfgs, net->named_parameters(), options_for(GetParam()));
  const Tensor loss = distributed.step([&] {
    distributed.zero_grad();
    const Tensor own = net->loss(rank(), 0);
    own.backward();
    return own;
  });
  const Tensor twin_loss = twin_lbfgs.step([&] {
    twin_lbfgs.zero_grad();
    Tensor mean = twin->loss(0, 0) / size();
    for (int r = 1; r < size(); ++r) mean = mean + twin->loss(r, 0) / size();
    mean.backward();
    return mean;
  });
  EXPECT_TRUE(close(loss.detach(), twin_loss.detach(), kTolerance));
  expect_twins();
}

TEST_P(Training, KeepsGradientsThatAreViewsOfOneBuffer) {
  const Tensor flat = torch::zeros({26}, net->a->weight.options());
  net->a->weight.mutable_grad() = flat.narrow(0, 0, 24).view({2, 12}).detach();
  net->a->bias.mutable_grad() = flat.narrow(0, 24, 2).detach();
  for (int step = 0; step < 3; ++step) {
    zero_both(/*set_to_none=*/false);
    backward_on_both(plain_work, step);
    step_both();
  }
  expect_twins();
  EXPECT_TRUE(close(flat.narrow(0, 24, 2), twin->a->bias.grad(), kTolerance));
}

TEST_P(Training, AveragesMixedTypesAndOneTensorThatIsTwoGradients) {
  std::vector<Tensor> parameters;
  for (const auto type : {at::kFloat, at::kBFloat16, at::kDouble, at::kFloat, at::kFloat}) {
    parameters.push_back(
        torch::zeros({50'000}, at::device(test_device()).dtype(type)).requires_grad_());
  }
  optim::SGD plain(parameters, 1);
  DistributedOptimizer distributed(plain, options_for(GetParam()));
  // Multiples of the size, so that every type holds the average exactly.
  const Tensor own = values_of(rank(), {50'000}) * size(), mean = values_of_all({50'000}).sum(0);
  for (int step = 0; step < 2; ++step) {
    distributed.zero_grad();
    for (int i = 0; i < 3; ++i) parameters[i].backward(own.to(parameters[i].dtype()));
    parameters[3].mutable_grad() = parameters[4].mutable_grad() = own.clone();
    distributed.synchronize();
    for (const Tensor& each : parameters)
      EXPECT_TRUE(close(each.grad().to(at::kFloat), mean, 0.01));
  }
}

TEST_P(Training, AveragesGradientsThatBackwardLeavesInOneBuffer) {
  for (const std::int64_t count : {2, 100'000}) {
    const Tensor a = torch::zeros({2 * count}, test_device()).requires_grad_(),
                 b = a.detach().clone().requires_grad_();
    optim::SGD plain(std::vector{a, b}, 1);
    DistributedOptimizer distributed(plain, options_for(GetParam()));
    for (int step = 0; step < 3; ++step) {
      distributed.zero_grad();
      const Tensor own = values_of(rank(), {2, count}, step) * size();
      (a.view({2, count}) + b.view({2, count})).mul(own).sum().backward();
      EXPECT_TRUE(a.grad().is_alias_of(b.grad())) << "LibTorch no longer does what this tests";
      distributed.synchronize();
      const Tensor mean = values_of_all({2, count}, step).sum(0).flatten();
      EXPECT_TRUE(close(a.grad(), mean, 1e-5));
      EXPECT_TRUE(close(b.grad(), mean, 1e-5));
    }
  }
}

TEST_P(Training, MatchesGradientsByIndexWhateverEachRanksLayout) {
  if (rank() == 0) net->conv->weight.set_data(net->conv->weight.contiguous());
  train(plain_work);
}

TEST_P(Training, NamesAGradientWhoseShapeDiffers) {
  if (size() == 1) GTEST_SKIP() << "one rank cannot differ";
  // Equally many elements, so only their shapes can tell.
  const Tensor weight =
      torch::ones({rank() == 0 ? 2 : 3, rank() == 0 ? 3 : 2}, test_device()).requires_grad_();
  optim::SGD plain(std::vector{weight}, 1);
  DistributedOptimizer distributed(plain, NamedTensors{{"odd", weight}}, options_for(GetParam()));
  weight.sum().backward();
  EXPECT_TRUE(
      fails(ErrorCode::Mismatch, {"grad.odd", "[2, 3]", "[3, 2]"}, [&] { distributed.step(); }));
}

TEST(Models, ThatDifferAreNamed) {
  if (size() == 1) GTEST_SKIP() << "one rank cannot differ";
  const nn::Linear layer(3, rank() == 0 ? 2 : 4);
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"weight", "[2, 3]", "[4, 3]"},
                    [&] { broadcast_parameters(*layer); }));
  optim::SGD sgd(rank() == 0 ? layer->parameters() : std::vector{layer->weight}, 0.1);
  EXPECT_TRUE(
      fails(ErrorCode::Mismatch, {"optimizers differ"}, [&] { DistributedOptimizer(sgd).step(); }));
  const nn::Linear same(3, 3);
  optim::SGD swapped(rank() == 0 ? same->parameters() : std::vector{same->bias, same->weight}, 0.1);
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"the order"},
                    [&] { DistributedOptimizer(swapped, same->named_parameters()).step(); }));
}

}  // namespace
}  // namespace halay::test
