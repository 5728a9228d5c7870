#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

// Compares first and second derivatives with one process that holds all ranks' inputs and adds up
// all ranks' losses.
void expect_gradients_of(const std::function<Tensor(const Tensor&)>& collective,
                         const std::function<Tensor(const std::vector<Tensor>&, int)>& alone,
                         const std::function<std::int64_t(int)>& rows_of) {
  const auto input_of = [&](int r) {
    return values_of(r, {rows_of(r), 2}).to(at::kDouble).requires_grad_();
  };
  const auto loss_of = [](int r, const Tensor& y) {
    return (y.pow(3) * values_of(r, y.sizes(), 1)).sum();
  };
  const auto derive = [](const Tensor& loss, const std::vector<Tensor>& inputs) {
    const auto first = torch::autograd::grad({loss}, inputs, {}, true, /*create_graph=*/true);
    return std::pair(first, torch::autograd::grad({torch::cat(first).square().sum()}, inputs));
  };

  std::vector<Tensor> inputs, losses;
  inputs.reserve(size());
  losses.reserve(size());
  for (int r = 0; r < size(); ++r) inputs.push_back(input_of(r));
  for (int r = 0; r < size(); ++r) losses.push_back(loss_of(r, alone(inputs, r)));
  const auto expected = derive(torch::stack(losses).sum(), inputs);
  const Tensor input = input_of(rank());
  const auto actual = derive(loss_of(rank(), collective(input)), {input});
  EXPECT_TRUE(close(actual.first[0], expected.first[rank()], 1e-9));
  EXPECT_TRUE(close(actual.second[0], expected.second[rank()], 1e-9));
}

TEST(Gradients, AreThoseOfTheSumOfAllRanksLosses) {
  using Inputs = std::vector<Tensor>;
  const auto three = [](int) { return 3; };
  expect_gradients_of([](const Tensor& x) { return allreduce(x); },
                      [](const Inputs& xs, int) { return torch::stack(xs).mean(0); }, three);
  expect_gradients_of(
      [](const Tensor& x) {
        return allreduce(x, {.name = "y", .op = Sum, .prescale = 0.5, .postscale = 3});
      },
      [](const Inputs& xs, int) { return torch::stack(xs).sum(0) * 1.5; }, three);
  expect_gradients_of([](const Tensor& x) { return broadcast(x, size() - 1); },
                      [](const Inputs& xs, int) { return torch::stack(xs)[-1]; }, three);
  expect_gradients_of([](const Tensor& x) { return allgather(x); },
                      [](const Inputs& xs, int) { return torch::cat(xs); },
                      [](int r) { return (r + 2) % 3; });
  const auto own_rows = [](const Tensor& all, int r) { return all.tensor_split(size())[r]; };
  expect_gradients_of(
      [](const Tensor& x) { return reducescatter(x, {.prescale = 2}); },
      [&](const Inputs& xs, int r) { return own_rows(torch::stack(xs).mean(0) * 2, r); }, three);
  // Rank r has r + 1 rows for each rank but the last.
  const auto splits_of = [](int r) {
    std::vector<std::int64_t> splits(size(), r + 1);
    splits.back() = size() == 1 ? 1 : 0;
    return splits;
  };
  expect_gradients_of(
      [&](const Tensor& x) { return alltoall(x, {.splits = splits_of(rank())}).output; },
      [&](const Inputs& xs, int r) {
        Inputs parts;
        for (int from = 0; from < size(); ++from)
          parts.push_back(xs[from].split(splits_of(from))[r]);
        return torch::cat(parts);
      },
      [](int r) { return (r + 1) * std::max(size() - 1, 1); });

  // Groups, with an integer tensor that has no gradient.
  const auto group_of = [](const Tensor& x) { return Inputs{x, x.detach().to(at::kLong), x * x}; };
  const auto joined = [](const Inputs& ys) { return torch::cat({ys[0], ys[2]}); };
  const auto stacked = [](const Inputs& xs) { return torch::stack(xs); };
  expect_gradients_of(
      [&](const Tensor& x) { return joined(grouped_allreduce(group_of(x), {.op = Sum})); },
      [&](const Inputs& xs, int) {
        return torch::cat({stacked(xs).sum(0), stacked(xs).square().sum(0)});
      },
      three);
  expect_gradients_of(
      [&](const Tensor& x) { return joined(grouped_allgather(group_of(x))); },
      [](const Inputs& xs, int) { return torch::cat({torch::cat(xs), torch::cat(xs).square()}); },
      [](int r) { return (r + 2) % 3; });
  expect_gradients_of(
      [&](const Tensor& x) { return joined(grouped_reducescatter(group_of(x), {.op = Sum})); },
      [&](const Inputs& xs, int r) {
        return torch::cat(
            {own_rows(stacked(xs).sum(0), r), own_rows(stacked(xs).square().sum(0), r)});
      },
      three);

  const Tensor x = own({3}).requires_grad_();
  allreduce(x, {.op = Sum}).sum().backward();  // Its incoming gradient is an expanded scalar.
  EXPECT_TRUE(close(x.grad(), torch::full_like(x, size())));
}

TEST(Gradients, FollowAProcessSetAndLeaveOutRanksThatHaveJoined) {
  if (size() < 3) GTEST_SKIP() << "needs a subset of two";
  const auto gradient_of = [](const std::function<Tensor(const Tensor&)>& collective) {
    const Tensor x = own({size()}).requires_grad_();
    const Tensor y = collective(x);
    (y * torch::arange(1, y.numel() + 1, y.options().requires_grad(false))).sum().backward();
    return x.grad().cpu();
  };
  const Tensor counting = torch::arange(1, size() + 1, at::kFloat);
  const ProcessSet set = add_process_set({0, 2});
  if (set.included()) {
    EXPECT_TRUE(close(gradient_of([&](auto& x) { return allgather(x, {.process_set = set}); }),
                      2 * (counting + set.rank() * size())));
    EXPECT_TRUE(close(gradient_of([&](auto& x) { return broadcast(x, 2, {.process_set = set}); }),
                      counting * rank()));
  }
  remove_process_set(set);
  if (rank() != 0) {
    EXPECT_TRUE(close(gradient_of([](auto& x) { return allgather(x); }),
                      (size() - 1) * (counting + (rank() - 1) * size())));
    EXPECT_TRUE(close(gradient_of([](auto& x) { return reducescatter(x, {.op = Sum}); }),
                      counting.gt(1).to(at::kFloat)));
  }
  join();

  const Tensor rows = allgather(own({2}).requires_grad_());
  EXPECT_TRUE(rank() == 0 || fails(ErrorCode::InvalidUsage, {"joined without running backward"},
                                   [&] { rows.sum().backward(); }));
  join();
}

TEST(Gradients, ThrowWhereThereAreNone) {
  const Tensor x = own({3}).requires_grad_();
  for (const Tensor& y :
       {allreduce(x, {.op = Max}), allreduce(x, {.op = Product}), allreduce(x, {.op = Adasum}),
        reducescatter(x, {.op = Min}), grouped_allreduce_({own({1}), x * 2})[1],
        synchronize(grouped_allgather_async({own({1}), x}))[1], allreduce_(x * 2),
        broadcast_(x * 2, 0), synchronize(allreduce_async(x)), synchronize(allreduce_async_(x * 2)),
        synchronize(allgather_async(x))}) {
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"has no gradient"}, [&] { y.sum().backward(); }));
  }
  // New values for a parameter are no op of the graph, but they do spoil what a graph has saved.
  const Tensor square = x.square().sum();
  EXPECT_TRUE(broadcast_(x, 0).is_leaf());
  EXPECT_THROW(square.backward(), c10::Error);
}

}  // namespace
}  // namespace halay::test
