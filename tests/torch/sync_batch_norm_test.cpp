#include "tests/torch/training.h"

namespace halay::test {
namespace {

struct Batches {
  std::vector<std::int64_t> shape;  // After the first dimension.
  double offset = 0;
  at::ScalarType dtype = at::kDouble;
  double tolerance = 1e-9;

  // Uneven, and empty on rank 2.
  Tensor of(int r, int seed) const {
    std::vector<std::int64_t> sizes{std::array{3, 1, 0, 5}.at(r % 4)};
    sizes.insert(sizes.end(), shape.begin(), shape.end());
    return values_of(r, sizes, seed).to(at::kDouble);
  }
  Tensor joint(int seed) const {
    std::vector<Tensor> all;
    all.reserve(size());
    for (int r = 0; r < size(); ++r) all.push_back(of(r, seed));
    return torch::cat(all);
  }
};

void expect_like_one_process(const nn::BatchNormOptions& options, const Batches& batches) {
  SyncBatchNorm ours(options);
  nn::BatchNorm1d theirs(options);
  ours->to(test_device());
  theirs->to(test_device());
  // Not by to(), which would convert the count of batches too.
  const auto convert = [](const nn::Module& layer, at::ScalarType dtype) {
    for (const Tensor& t : layer.parameters()) t.set_data(values_of(0, {3}).to(dtype));
    for (const Tensor& t : layer.buffers()) t.set_data(t.is_floating_point() ? t.to(dtype) : t);
  };
  convert(*ours, batches.dtype == at::kDouble ? at::kDouble : at::kFloat);
  convert(*theirs, at::kDouble);
  const auto is_close = [&](const Tensor& a, const Tensor& b) {
    return close(a.detach().to(at::kDouble), b.detach().to(at::kDouble), batches.tolerance);
  };
  for (int step = 0; step < 3; ++step) {
    ours->train(step < 2);
    theirs->train(step < 2);
    Tensor x = (batches.of(rank(), step) + batches.offset).to(batches.dtype);
    if (x.dim() == 4) x = x.contiguous(at::MemoryFormat::ChannelsLast);
    const Tensor all = (batches.joint(step) + batches.offset).requires_grad_();
    const Tensor y = ours(x.requires_grad_()),
                 expected = theirs(all.reshape({all.size(0), 3, -1})).view_as(all);
    ASSERT_EQ(y.scalar_type(), batches.dtype);
    (y * batches.of(rank(), 9)).sum().backward();
    (expected * batches.joint(9)).sum().backward();
    EXPECT_TRUE(is_close(allgather(y.detach()), expected));
    EXPECT_TRUE(is_close(allgather(x.grad()), all.grad()));
  }
  for (std::size_t i = 0; i < ours->parameters().size(); ++i) {
    EXPECT_TRUE(is_close(allreduce(ours->parameters()[i].grad(), {.op = Sum}),
                         theirs->parameters()[i].grad()));
  }
  ASSERT_EQ(ours->named_buffers().keys(), theirs->named_buffers().keys());
  for (std::size_t i = 0; i < ours->buffers().size(); ++i)
    EXPECT_TRUE(is_close(ours->buffers()[i], theirs->buffers()[i]));
}

TEST(SyncBatchNorm, IsBatchNormOnTheJointBatch) {
  const nn::BatchNormOptions usual(3);
  expect_like_one_process(usual, {{3}});
  expect_like_one_process(usual, {{3, 2, 2}});
  expect_like_one_process(nn::BatchNormOptions(3).momentum(std::nullopt).affine(false), {{3, 4}});
  expect_like_one_process(nn::BatchNormOptions(3).track_running_stats(false), {{3, 1, 2, 2}});
  // A sum of squares would lose the variance here.
  expect_like_one_process(usual, {{3, 8}, 5000, at::kFloat, 2e-2});
  expect_like_one_process(usual, {{3, 8}, 0, at::kBFloat16, 5e-2});
}

TEST(SyncBatchNorm, WorksInASequentialInASetAndWhileOthersHaveJoined) {
  nn::Sequential model(SyncBatchNorm(2), nn::Identity());
  model->to(test_device());
  EXPECT_TRUE(mentions(c10::str(*model->clone()), {"halay::SyncBatchNorm(2, eps=1e-05"}));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"[N, 2, ...]", "[4, 3]"},
                    [&] { model->forward(own({4, 3})); }));
  if (size() < 3) return;
  const auto normalized = [](const Tensor& x) {
    return torch::batch_norm(x, {}, {}, {}, {}, true, 0, 1e-5, false);
  };
  const Tensor x = own({4, 2}).requires_grad_();
  const Tensor expected = rank() == 0 ? normalized(x.detach())
                                      : normalized(values_of_all({4, 2}).slice(0, 1).flatten(0, 1))
                                            .narrow(0, 4L * (rank() - 1), 4);
  std::vector<int> others(size() - 1);
  std::iota(others.begin(), others.end(), 1);
  const ProcessSet set = add_process_set(others);
  SyncBatchNorm in_set(2, {.process_set = set});
  in_set->to(test_device());
  const Tensor y = in_set(x);
  EXPECT_TRUE(close(y.detach(), expected, 1e-5));
  y.square().sum().backward();
  remove_process_set(set);
  if (rank() != 0) {
    const Tensor without_0 = model->forward(x);
    EXPECT_TRUE(close(without_0.detach(), expected, 1e-5));
    EXPECT_TRUE(close(torch::autograd::grad({without_0.square().sum()}, {x})[0], x.grad(), 1e-5));
  }
  join();
}

}  // namespace
}  // namespace halay::test
