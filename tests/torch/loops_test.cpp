// Loops that leave the usual path: threads, dropped batches, and parameters that change.

#include <torch/csrc/autograd/forward_grad.h>

#include <latch>
#include <thread>

#include "tests/torch/training.h"

namespace halay::test {
namespace {

TEST_P(Training, LosesNoPassOfThreadsThatRunBackwardAtOnce) {
  constexpr int kThreads = 4;
  train([](Net& model, int r, int step, const Backward& backward) {
    std::latch ready(kThreads);
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([&, loss = model->loss(r, step * kThreads + i, i == r) / kThreads] {
        test_device();
        ready.arrive_and_wait();
        backward(loss);
      });
    }
  });
}

TEST_P(Training, ForgetsABatchThatTheModelsZeroGradDrops) {
  for (const bool set_to_none : {true, false}) {
    for (int step = 0; step < 3; ++step) {
      zero_both();
      if (rank() != step) net->loss(rank(), 9).backward();
      net->zero_grad(set_to_none);
      backward_on_both(plain_work, step);
      step_both();
    }
  }
  expect_twins();
}

TEST_P(Training, FollowsAParameterThatGrowsOrChangesItsType) {
  const Tensor weight = torch::zeros({2}, test_device()).requires_grad_();
  Distributed<optim::SGD> changing({weight}, 1, options_for(GetParam()));
  for (const auto& [count, type] :
       {std::pair(2, at::kFloat), {5, at::kFloat}, {5, at::kDouble}, {1, at::kDouble}}) {
    changing.zero_grad();
    weight.set_data(torch::zeros({count}, at::device(test_device()).dtype(type)));
    Tensor expected = torch::zeros_like(weight);
    for (int step = 0; step < 3; ++step) {
      changing.zero_grad();
      (weight * own({count}, step)).sum().backward();
      changing.step();
      expected -= sum_of({count}, step).to(type) / size();
    }
    EXPECT_TRUE(close(weight.detach(), expected, 1e-6));
  }
}

TEST(ForwardMode, IsRefusedAndNotDropped) {
  const std::uint64_t level = torch::autograd::ForwardADLevel::get_next_idx();
  const Tensor dual =
      at::_make_dual(torch::ones({4, 2}), torch::ones({4, 2}), static_cast<std::int64_t>(level));
  for (const auto& op : std::vector<std::function<void()>>{
           [&] { allreduce(dual); }, [&] { allreduce_async_(dual); }, [&] { broadcast(dual, 0); },
           [&] { grouped_allgather({torch::ones({1}), dual}); },
           [&] { allreduce(dual * torch::ones({1}).requires_grad_()); }}) {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"forward-mode"}, op));
  }
  if (size() > 1) {
    EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"forward-mode"},
                      [&] { SyncBatchNorm(nn::BatchNormOptions(2))(dual); }));
  }
  torch::autograd::ForwardADLevel::release_idx(level);
}

TEST(Broadcasting, ThatOneRankRefusesCanBeRepeated) {
  NamedTensors tensors{{"first", own({3})}, {"last", own({2}, 1)}};
  if (rank() == size() - 1) {
    NamedTensors bad = tensors;
    bad["last"] = torch::eye(2).to_sparse();
    EXPECT_TRUE(
        fails(ErrorCode::InvalidArgument, {"last", "sparse"}, [&] { broadcast_parameters(bad); }));
  }
  broadcast_parameters(tensors);
  EXPECT_TRUE(close(tensors["first"], values_of(0, {3})));
  EXPECT_TRUE(close(tensors["last"], values_of(0, {2}, 1)));
}

}  // namespace
}  // namespace halay::test
