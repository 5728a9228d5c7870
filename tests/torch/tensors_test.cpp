// The collectives on tensors: types, layouts and handles.

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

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

}  // namespace
}  // namespace halay::test
