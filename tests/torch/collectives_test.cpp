// Alltoall, reducescatter, groups, compression, sparse tensors and objects.

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

TEST(Alltoall, GivesTheRowsOfEachSenderAndHowManyTheyAre) {
  // Rank r has r + t rows for rank t, and its tensor is strided.
  const auto splits_of = [](int r) {
    std::vector<std::int64_t> splits(size());
    std::iota(splits.begin(), splits.end(), r);
    return splits;
  };
  const auto input_of = [](int r) {
    return values_of(r, {3, r * size() + size() * (size() - 1) / 2}).t();
  };
  std::vector<Tensor> expected;
  expected.reserve(size());
  for (int r = 0; r < size(); ++r) expected.push_back(input_of(r).split(splits_of(r))[rank()]);
  const AlltoallOptions options{.splits = splits_of(rank())};
  for (const auto& [output, received] : {alltoall(input_of(rank()), options),
                                         synchronize(alltoall_async(input_of(rank()), options))}) {
    EXPECT_TRUE(close(output, torch::cat(expected)));
    EXPECT_EQ(received, splits_of(rank()));
  }
}

TEST(Reducescatter, GivesThisRanksRowsWhateverTheLayout) {
  for (const std::int64_t rows : {0, 2, 7}) {
    const Tensor expected = sum_of({2, rows}).t().tensor_split(size())[rank()],
                 x = own({2, rows}).t();
    EXPECT_TRUE(close(reducescatter(x, {.op = Sum}), expected));
    EXPECT_TRUE(close(synchronize(reducescatter_async(x.contiguous())), expected / size(), 1e-6));
    EXPECT_TRUE(close(x, own({2, rows}).t()));
  }
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"scalar"}, [] { reducescatter(own({})); }));
}

TEST(Groups, TakeAnyTensorInAnyPlace) {
  const auto group = [](const auto& make) {
    return std::vector<Tensor>{make({3}), make({4, 2}).t(), make({0}), make({5}).to(at::kLong)};
  };
  const auto own_group = [&] { return group([](at::IntArrayRef shape) { return own(shape); }); };
  const std::vector<Tensor> first = own_group(), second = own_group();
  const GroupHandle in_place = grouped_allreduce_async_(second, {.op = Sum});
  for (const auto& results :
       {grouped_allreduce(own_group(), {.op = Sum}), grouped_allreduce_(first, {.op = Sum}), first,
        synchronize(grouped_allreduce_async(own_group(), {.op = Sum})), synchronize(in_place),
        second}) {
    ASSERT_EQ(results.size(), 4);
    for (int i = 0; i < 4; ++i)
      EXPECT_TRUE(close(results[i], allreduce(own_group()[i], {.op = Sum})));
  }
  EXPECT_TRUE(poll(in_place));
  const auto gathered = synchronize(grouped_allgather_async(own_group()));
  const auto scattered = synchronize(grouped_reducescatter_async(own_group()));
  for (int i = 0; i < 4; ++i) {
    EXPECT_TRUE(close(gathered[i], allgather(own_group()[i])));
    EXPECT_TRUE(close(scattered[i], reducescatter(own_group()[i]), 1e-6));
  }
  EXPECT_TRUE(grouped_allreduce({}).empty() && synchronize(grouped_allgather_async({})).empty());

  const Tensor x = own({2});
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"tensor 1 shares"}, [&] { grouped_allreduce_({x, x}); }));
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"undefined"}, [&] { grouped_allreduce({x, Tensor()}); }));
  EXPECT_TRUE(!uses_gpu() || fails(ErrorCode::InvalidArgument, {"one device"},
                                   [&] { grouped_allreduce({x, x.cpu()}); }));
}

TEST(Compression, RoundsFloatsOnTheWayAndKeepsTheirType) {
  // Each type has the bits for its own step above 1, and for no smaller one.
  const Tensor x =
      torch::tensor({1 + 0x1p-7, 1 + 0x1p-10, 1 + 0x1p-20}, at::kDouble).to(test_device());
  const Tensor integers = torch::full({2}, 1'000'001, x.options().dtype(at::kLong));
  for (const auto& [compression, kept] :
       {std::pair(Compression::Bf16, 1), {Compression::Fp16, 2}}) {
    const AllreduceOptions options{.op = Max, .compression = compression};
    Tensor expected = x.clone();
    expected.slice(0, kept).fill_(1);
    EXPECT_TRUE(close(allreduce(x, options), expected));
    EXPECT_TRUE(close(allreduce_(x.to(at::kFloat), options), expected.to(at::kFloat)));
    EXPECT_TRUE(close(reducescatter(x, options), expected.tensor_split(size())[rank()]));
    EXPECT_TRUE(close(grouped_allreduce({x, integers}, options)[1], integers));
  }
}

TEST(Sparse, AddsTheEntriesOfAllRanksAlsoWhereSomeHaveNone) {
  const auto dense_of = [](int r) {
    return values_of(r, {6, 2}) * (values_of(r, {6, 1}, 1) > 0) * (r % 3 != 1);
  };
  Tensor sum = dense_of(0);
  for (int r = 1; r < size(); ++r) sum += dense_of(r);
  for (const std::int64_t sparse_dim : {1, 2}) {
    const Tensor x = dense_of(rank()).to_sparse(sparse_dim);
    const Tensor result = sparse_allreduce(x, {.op = Sum});
    EXPECT_TRUE(result.is_sparse() && result.sparse_dim() == sparse_dim);
    EXPECT_TRUE(close(result.to_dense(), sum));
    EXPECT_TRUE(close(synchronize(sparse_allreduce_async(x)).to_dense(), sum / size(), 1e-6));
  }
  const auto refused = [](ErrorCode code, const Tensor& x, ReduceOp op, std::string_view reason) {
    return fails(code, {reason}, [&] { sparse_allreduce(x, {.op = op}); });
  };
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, sum, Sum, "to_sparse()"));
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, sum.to_sparse(), Max, "only Sum and Average"));
  EXPECT_TRUE(
      refused(ErrorCode::InvalidArgument, sum.to(at::kInt).to_sparse(), Average, "not defined"));
  if (size() == 1) return;
  EXPECT_TRUE(refused(ErrorCode::Mismatch, own({rank() == 0 ? 7 : 8}).to_sparse(), Sum,
                      "rank 0 has shape [*, 7]"));
  EXPECT_TRUE(
      refused(ErrorCode::Mismatch, sum.to_sparse(), rank() == 0 ? Sum : Average, "rank 0 has"));
}

TEST(Objects, AreStringsOfAnyBytesAndLength) {
  const auto text_of = [](int r) {
    return std::string("\0\xff\"", r == 1 ? 0 : 3) + std::string(r * (r - 1) * 50'000UL, 'x');
  };
  for (int root = 0; root < size(); ++root)
    EXPECT_EQ(broadcast_object(text_of(rank()), root), text_of(root));
  EXPECT_EQ(synchronize(broadcast_object_async(rank() == 0 ? "literal" : "")), "literal");
  const std::vector<std::string> all = allgather_object(text_of(rank()));
  ASSERT_EQ(all.size(), size());
  for (int r = 0; r < size(); ++r) EXPECT_EQ(all[r], text_of(r));
  EXPECT_TRUE(size() == 1 || fails(ErrorCode::Mismatch, {"broadcast_object", "root"},
                                   [] { broadcast_object("x", rank()); }));
}

TEST(Objects, AreIValuesWhateverTheReceiversPass) {
  c10::Dict<std::string, Tensor> weights;
  weights.insert("w", own({2}).requires_grad_());
  const c10::IValue nested =
      c10::ivalue::Tuple::create(rank(), 0.5, "é", c10::List<std::int64_t>({1, 2}), weights);
  const auto got = broadcast_object(rank() == size() - 1 ? nested : c10::IValue(), size() - 1)
                       .toTuple()
                       ->elements();
  EXPECT_TRUE(got[0].toInt() == size() - 1 && got[1].toDouble() == 0.5 &&
              got[2].toStringRef() == "é");
  EXPECT_EQ(got[3].toIntVector(), (std::vector<std::int64_t>{1, 2}));
  EXPECT_TRUE(close(got[4].toGenericDict().at("w").toTensor(), values_of(size() - 1, {2}).cpu()));
  EXPECT_EQ(broadcast_object(rank() + 5).toInt(), 5);

  const auto capsule = c10::IValue::make_capsule(c10::make_intrusive<torch::CustomClassHolder>());
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"cannot be pickled"}, [&] { allgather_object(capsule); }));
  if (rank() != 1) {
    const std::vector<c10::IValue> all = synchronize(allgather_object_async(rank()));
    for (int r = 0; r < size(); ++r) EXPECT_TRUE(r == 1 ? all[r].isNone() : all[r].toInt() == r);
  }
  join();
}

}  // namespace
}  // namespace halay::test
