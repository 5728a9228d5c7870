// The collectives on tensors: types, layouts, handles, custom ops and gradients.

#include <ATen/core/dispatch/Dispatcher.h>

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

Tensor own(torch::IntArrayRef shape, int seed = 0) {
  return values_of(rank(), shape, seed);
}

Tensor sum_of(torch::IntArrayRef shape, int seed = 0) {
  return values_of_all(shape, seed).sum(0);
}

TEST(Tensors, EveryFormGivesTheSameResult) {
  const Tensor input = own({3, 5}), sum = sum_of({3, 5}), last = values_of(size() - 1, {3, 5});
  EXPECT_TRUE(close(allreduce(input), sum / size(), 1e-6));
  EXPECT_TRUE(close(allreduce(input, {.op = Sum, .prescale = 2, .postscale = 3}), sum * 6));
  EXPECT_TRUE(
      close(synchronize(allreduce_async(input, {.op = Max})), values_of_all({3, 5}).amax(0)));
  EXPECT_TRUE(close(broadcast(input, size() - 1), last));
  EXPECT_TRUE(close(synchronize(broadcast_async(input, size() - 1)), last));
  EXPECT_TRUE(close(allgather(input), values_of_all({3, 5}).flatten(0, 1)));
  EXPECT_TRUE(close(input, own({3, 5})));

  const Tensor a = input.clone(), b = input.clone(), c = input.clone(), d = input.clone();
  const Handle reducing = allreduce_async_(a, {.name = "a", .op = Sum});
  const Handle copying = broadcast_async_(b, size() - 1, {.name = "b"});
  EXPECT_TRUE(allreduce_(c, {.op = Sum}).is_same(c));
  EXPECT_TRUE(broadcast_(d, size() - 1).is_same(d));
  while (!poll(reducing)) std::this_thread::yield();
  EXPECT_TRUE(synchronize(reducing).is_same(a) && synchronize(reducing).is_same(a));
  synchronize(copying);
  EXPECT_TRUE(close(a, sum) && close(c, sum) && close(b, last) && close(d, last));
  EXPECT_GT(a._version(), input.clone()._version());
}

TEST(Tensors, KeepTheirDtype) {
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kChar, at::kShort,
                           at::kInt, at::kLong, at::kByte, at::kUInt16, at::kUInt32, at::kUInt64,
                           at::kBool, at::kComplexFloat, at::kComplexDouble}) {
    // Negative values too, since only Max tells a signed type from an unsigned one.
    const bool is_signed = at::isSignedType(dtype);
    const Tensor all = is_signed ? values_of_all({9}) : values_of_all({9}).abs();
    const Tensor input = all[rank()].to(dtype);
    const auto wide = [](const Tensor& t) { return t.to(at::kComplexDouble); };
    const Tensor sum = allreduce(input, {.op = Sum});
    EXPECT_EQ(sum.scalar_type(), dtype);
    EXPECT_TRUE(close(wide(sum), wide(all.sum(0).to(dtype)))) << dtype;
    if (at::isComplexType(dtype)) continue;
    EXPECT_TRUE(close(wide(allreduce(input, {.op = Max})), wide(all.amax(0).to(dtype)))) << dtype;
  }
}

TEST(Tensors, MatchByLogicalIndexWhateverTheirLayout) {
  // Each makes a [2, 3, 4, 5] view of a larger or differently ordered tensor.
  const std::vector<std::function<Tensor(const Tensor&)>> views{
      [](const Tensor& t) { return t.narrow(0, 7, 120).view({2, 3, 4, 5}); },
      [](const Tensor& t) { return t.narrow(0, 0, 120).view({2, 4, 5, 3}).permute({0, 3, 1, 2}); },
      [](const Tensor& t) { return t.narrow(0, 0, 120).view({2, 3, 5, 4}).transpose(2, 3); },
      [](const Tensor& t) { return t.view({2, 3, 4, 5, 2}).select(4, 1); },
      [](const Tensor& t) { return t.narrow(0, 0, 120).view({2, 3, 4, 5})._neg_view(); },
  };
  const std::vector<std::int64_t> shape{2, 3, 4, 5};
  for (std::size_t i = 0; i < views.size(); ++i) {
    const auto& view_of = views[(i + rank()) % views.size()];  // Ranks differ in layout.
    const auto holding = [&](const Tensor& values) {
      const Tensor storage = torch::full({240}, 99.0, test_device());
      view_of(storage).copy_(values);
      return storage;
    };
    const Tensor reduced = holding(own(shape)), copied = holding(own(shape));
    EXPECT_TRUE(close(allreduce(view_of(reduced), {.op = Sum}), sum_of(shape)));
    EXPECT_TRUE(close(allgather(view_of(reduced)), values_of_all(shape).flatten(0, 1)));
    allreduce_(view_of(reduced), {.op = Sum});
    synchronize(broadcast_async_(view_of(copied), 0));
    EXPECT_TRUE(close(reduced, holding(sum_of(shape))));
    EXPECT_TRUE(close(copied, holding(values_of(0, shape))));
  }

  const Tensor z = torch::complex(own({4}), own({4}, 1));
  allreduce_(rank() == 0 ? z.conj() : z, {.op = Sum});
  const Tensor imaginary = sum_of({4}, 1) - 2 * values_of(0, {4}, 1);
  EXPECT_TRUE(close(z, torch::complex(sum_of({4}), rank() == 0 ? -imaginary : imaginary)));

  const Tensor expanded = own({1, 4}).expand({3, 4});
  EXPECT_TRUE(close(allreduce(expanded, {.op = Sum}), sum_of({1, 4}).expand({3, 4})));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"expand()"}, [&] { allreduce_(expanded); }));
}

TEST(Tensors, MayBeEmptyScalarOrInferenceTensors) {
  for (const std::vector<std::int64_t>& shape : {std::vector<std::int64_t>{0}, {1, 0, 2}, {}}) {
    EXPECT_TRUE(close(allreduce(own(shape), {.op = Sum}), sum_of(shape)));
    EXPECT_TRUE(close(broadcast(own(shape), 0), values_of(0, shape)));
  }
  const int middle = size() / 2;
  const Tensor gathered = allgather(own({rank() == middle ? 2 : 0, 3}));
  EXPECT_TRUE(close(gathered, values_of(middle, {2, 3})));
  EXPECT_EQ(gathered.resize_({100, 3}).numel(), 300);
  EXPECT_TRUE(close(allgather(own({0, 3})), own({0, 3})));

  const c10::InferenceMode inference;
  EXPECT_TRUE(close(allreduce_(own({2, 3}).t(), {.op = Sum}), sum_of({2, 3}).t()));
}

TEST(Tensors, ThatCannotBeSentAreRefused) {
  const auto refused = [](const Tensor& tensor, std::string_view reason) {
    const auto blocking = fails(ErrorCode::InvalidArgument, {"\"x\"", reason},
                                [&] { allreduce(tensor, {.name = "x"}); });
    if (!blocking) return blocking;
    return fails(ErrorCode::InvalidArgument, {reason}, [&] { allreduce_async_(tensor); });
  };
  EXPECT_TRUE(refused(Tensor(), "undefined"));
  EXPECT_TRUE(refused(torch::eye(2).to_sparse(), "sparse"));
  EXPECT_TRUE(refused(torch::zeros({2}, at::kFloat8_e4m3fn), "Float8_e4m3fn"));
  EXPECT_TRUE(refused(torch::zeros({2}, at::kBool), "Average is not defined for bool"));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"scalar"}, [] { allgather(own({})); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"empty"}, [] { synchronize(Handle()); }));
  if (size() == 1) return;
  const Tensor strided = own({2, 4}).select(1, 0);
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"Max", "Min"},
                    [&] { allreduce_(strided, {.op = rank() == 0 ? Min : Max}); }));
  EXPECT_TRUE(close(strided, own({2, 4}).select(1, 0)));
}

// Calls a custom op by name, as TorchScript or Python would, with defaults for what is not given.
c10::IValue call(const std::string& name, torch::jit::Stack arguments) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("halay::" + name).c_str(), "");
  op.schema().checkAndNormalizeInputs(arguments);
  op.callBoxed(arguments);
  return arguments.empty() ? c10::IValue() : arguments.front();
}

TEST(CustomOps, RunByName) {
  const Tensor sum = sum_of({4}), first = values_of(0, {4});
  const auto finished = [](const c10::IValue& handle) {
    return call("synchronize", {handle}).toTensor();
  };
  EXPECT_TRUE(close(call("allreduce", {own({4})}).toTensor(), sum / size(), 1e-6));
  EXPECT_TRUE(close(call("broadcast", {own({4}), 0}).toTensor(), first));
  EXPECT_TRUE(close(call("allgather", {own({4})}).toTensor(), values_of_all({4}).flatten()));
  EXPECT_TRUE(close(finished(call("allreduce_async", {own({4}), "x", 1})), sum));
  EXPECT_TRUE(close(finished(call("broadcast_async", {own({4}), 0})), first));
  EXPECT_TRUE(close(finished(call("allgather_async", {own({4})})), values_of_all({4}).flatten()));
  const Tensor a = own({4}), b = own({4}), c = own({4}), d = own({4});
  call("allreduce_", {a, "", 1});
  call("broadcast_", {b, 0});
  finished(call("broadcast_async_", {d, 0}));
  const c10::IValue handle = call("allreduce_async_", {c, "", 1});
  while (!call("poll", {handle}).toBool()) std::this_thread::yield();
  finished(handle);
  call("barrier", {});
  EXPECT_TRUE(close(a, sum) && close(b, first) && close(c, sum) && close(d, first));
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"has been synchronized"}, [&] { finished(handle); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"257"}, [&] { call("allreduce", {a, "", 257}); }));
}

TEST(CustomOps, GiveShapesForMetaTensorsWithoutOtherRanks) {
  if (rank() != 0) return;
  const Tensor meta = torch::empty({2, 3}, torch::device(at::kMeta).dtype(at::kHalf));
  for (const Tensor& result :
       {allreduce(meta), broadcast(meta, 0), allreduce_(meta), broadcast_(meta, 0)}) {
    EXPECT_TRUE(result.is_meta() && result.sizes() == meta.sizes() && result.dtype() == at::kHalf);
  }
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"meta"}, [&] { allgather(meta); }));
}

// Compares first and second derivatives with one process that holds all ranks' inputs and adds up
// all ranks' losses.
void expect_gradients_of(const std::function<Tensor(const Tensor&)>& collective,
                         const std::function<Tensor(const std::vector<Tensor>&)>& alone,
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
  for (int r = 0; r < size(); ++r) losses.push_back(loss_of(r, alone(inputs)));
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
                      [](const Inputs& xs) { return torch::stack(xs).mean(0); }, three);
  expect_gradients_of(
      [](const Tensor& x) {
        return allreduce(x, {.name = "y", .op = Sum, .prescale = 0.5, .postscale = 3});
      },
      [](const Inputs& xs) { return torch::stack(xs).sum(0) * 1.5; }, three);
  expect_gradients_of([](const Tensor& x) { return broadcast(x, size() - 1); },
                      [](const Inputs& xs) { return torch::stack(xs)[-1]; }, three);
  expect_gradients_of([](const Tensor& x) { return allgather(x); },
                      [](const Inputs& xs) { return torch::cat(xs); },
                      [](int r) { return (r + 2) % 3; });

  const Tensor x = own({3}).requires_grad_();
  allreduce(x, {.op = Sum}).sum().backward();  // Its incoming gradient is an expanded scalar.
  EXPECT_TRUE(close(x.grad(), torch::full_like(x, size())));
}

TEST(Gradients, ThrowWhereThereAreNone) {
  const Tensor x = own({3}).requires_grad_();
  for (const Tensor& y : {allreduce(x, {.op = Max}), allreduce(x, {.op = Product}),
                          allreduce_(x * 2), broadcast_(x * 2, 0), synchronize(allreduce_async(x)),
                          synchronize(allreduce_async_(x * 2)), synchronize(allgather_async(x))}) {
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"has no gradient"}, [&] { y.sum().backward(); }));
  }
  // New values for a parameter are no op of the graph, but they do spoil what a graph has saved.
  const Tensor square = x.square().sum();
  EXPECT_TRUE(broadcast_(x, 0).is_leaf());
  EXPECT_THROW(square.backward(), c10::Error);
}

}  // namespace
}  // namespace halay::test
