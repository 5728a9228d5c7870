#include <ATen/core/dispatch/Dispatcher.h>

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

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

TEST(CustomOps, IncludeGroupsScattersAndObjects) {
  const std::vector<Tensor> two{own({size()}), own({size()}, 1)};
  const Tensor sum = sum_of({size()}, 1), column = values_of_all({size()}).select(1, rank());
  const auto all_of = [](const c10::IValue& handle) {
    return call("synchronize_all", {handle}).toTensorVector();
  };
  EXPECT_TRUE(close(call("grouped_allreduce", {two, "", 1}).toTensorVector()[1], sum));
  EXPECT_TRUE(close(all_of(call("grouped_allreduce_async", {two, "", 1}))[1], sum));
  EXPECT_TRUE(close(call("grouped_allgather", {two}).toTensorVector()[0],
                    values_of_all({size()}).flatten()));
  EXPECT_TRUE(
      close(call("grouped_reducescatter", {two, "", 1}).toTensorVector()[1][0], sum[rank()]));
  EXPECT_TRUE(close(call("reducescatter", {two[1], "", 1}).toTensor()[0], sum[rank()]));
  EXPECT_TRUE(close(call("alltoall", {two[0]}).toTensor(), column));
  EXPECT_TRUE(close(all_of(call("alltoall_async", {two[0]}))[1], torch::ones({size()}, at::kLong)));
  EXPECT_TRUE(
      close(call("sparse_allreduce", {two[1].to_sparse(), "", 1}).toTensor().to_dense(), sum));
  EXPECT_TRUE(close(
      all_of(call("sparse_allreduce_async", {two[1].to_sparse(), "", 1}))[0].to_dense(), sum));
  call("grouped_allreduce_", {two, "", 1});
  EXPECT_TRUE(close(two[1], sum));
  EXPECT_EQ(call("broadcast_object", {std::to_string(rank())}).toStringRef(), "0");
  EXPECT_EQ(call("allgather_object", {"x"}).toListRef().size(), size());
  EXPECT_LT(call("join", {}).toInt(), size());
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"no process set 99"}, [] { call("barrier", {"", 99}); }));
}

TEST(CustomOps, GiveShapesForMetaTensorsWithoutOtherRanks) {
  if (rank() != size() / 2) return;
  const Tensor meta = torch::empty({2, 3}, torch::device(at::kMeta).dtype(at::kHalf));
  for (const Tensor& result :
       {allreduce(meta), broadcast(meta, 0), allreduce_(meta), broadcast_(meta, 0),
        grouped_allreduce({meta, meta})[1], grouped_allreduce_({meta})[0]}) {
    EXPECT_TRUE(result.is_meta() && result.sizes() == meta.sizes() && result.dtype() == at::kHalf);
  }
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"meta"}, [&] { allgather(meta); }));
  for (const Tensor& part : {reducescatter(meta), grouped_reducescatter({meta})[0]}) {
    EXPECT_TRUE(part.is_meta() &&
                part.sizes() == at::IntArrayRef({scattered_rows(2, rank(), size()), 3}));
  }
}

}  // namespace
}  // namespace halay::test
