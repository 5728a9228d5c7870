// The back end of torch.distributed from C++, on CPUs and GPUs. tests/python/distributed has more.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <halay/torch/process_group.h>

#include "tests/support/gpu.h"
#include "tests/torch/fixture.h"
#include "torch_ops/ops/core/stream.h"

namespace halay::test {
namespace {

using torch::Tensor;
using Tensors = ProcessGroupHalay::Tensors;
using TensorLists = ProcessGroupHalay::TensorLists;

class ProcessGroups : public testing::Test {
 protected:
  static void SetUpTestSuite() { world() = ProcessGroupHalay::create(); }
  static void TearDownTestSuite() { world() = nullptr; }

  static ProcessGroupHalay::Pointer& world() {
    static auto* const group = new ProcessGroupHalay::Pointer;
    return *group;
  }

  static Tensor blank(torch::IntArrayRef shape) { return torch::full(shape, 99.0, test_device()); }

  static Tensor strided(const Tensor& values) {
    return torch::zeros({values.size(1), values.size(0)}, values.options()).t().copy_(values);
  }

  static ProcessGroupHalay::Result add_up(ProcessGroupHalay& group, const Tensor& tensor,
                                          const c10d::ReduceOp& op = c10d::ReduceOp::SUM) {
    Tensors tensors{tensor};
    c10d::AllreduceOptions options;
    options.reduceOp = op;
    return group.allreduce(tensors, options);
  }
};

TEST_F(ProcessGroups, ReduceInPlaceAndToARoot) {
  EXPECT_EQ(world()->getRank(), rank());
  for (const Tensor& tensor : {own({50, 7}), strided(own({50, 7}))}) {
    add_up(*world(), tensor)->wait();
    EXPECT_TRUE(close(tensor, sum_of({50, 7})));
  }
  Tensor expected = torch::zeros({300}, torch::kInt);
  for (int r = 0; r < size(); ++r) expected.bitwise_xor_(values_of(r, {300}).cpu().to(torch::kInt));
  const Tensor bits = own({300}).to(torch::kInt);
  add_up(*world(), bits, c10d::ReduceOp::BXOR)->wait();
  EXPECT_TRUE(close(bits.cpu(), expected));

  Tensors tensors{own({9000})};
  c10d::ReduceOptions options;
  options.rootRank = size() - 1;
  world()->reduce(tensors, options)->wait();
  EXPECT_TRUE(close(tensors[0], rank() == size() - 1 ? sum_of({9000}) : own({9000})));
}

TEST_F(ProcessGroups, GatherAndScatterIntoTheCallersBuffers) {
  Tensor whole = blank({size(), 500}), part = whole[rank()].copy_(own({500}));
  world()->_allgather_base(whole, part)->wait();
  EXPECT_TRUE(close(whole, values_of_all({500})));
  whole = own({size(), 500});
  part = blank({500});
  world()->_reduce_scatter_base(part, whole)->wait();
  EXPECT_TRUE(close(part, sum_of({size(), 500})[rank()]));

  TensorLists lists(1);
  for (int r = 0; r < size(); ++r) lists[0].push_back(blank({r, 3}));
  Tensors one{own({rank(), 3})};
  world()->allgather(lists, one)->wait();
  for (int r = 0; r < size(); ++r) EXPECT_TRUE(close(lists[0][r], values_of(r, {r, 3})));
  world()->reduce_scatter(one, lists)->wait();
  EXPECT_TRUE(close(one[0], size() * own({rank(), 3})));

  whole = blank({size(), 40});
  lists = rank() == 0 ? TensorLists{whole.unbind()} : TensorLists{};
  one = {own({40})};
  world()->gather(lists, one)->wait();
  EXPECT_TRUE(close(whole, rank() == 0 ? values_of_all({40}) : blank({size(), 40})));
  one = {blank({40})};
  world()->scatter(one, lists)->wait();
  EXPECT_TRUE(close(one[0], own({40})));

  std::vector<std::int64_t> even;
  whole = own({size(), 40});
  world()->alltoall_base(whole, whole, even, even)->wait();
  EXPECT_TRUE(close(whole, values_of_all({size(), 40}).select(1, rank())));
}

TEST_F(ProcessGroups, AddSparseTensors) {
  const Tensor sparse = own({6, 2}).cpu().to_sparse(1).to(test_device());
  add_up(*world(), sparse)->wait();
  EXPECT_TRUE(close(sparse.cpu().to_dense(), sum_of({6, 2}).cpu()));
}

TEST_F(ProcessGroups, PassTensorsAroundARingInBothApis) {
  const int next = (rank() + 1) % size(), before = (rank() + size() - 1) % size();
  Tensors sent{own({300, 30})}, received{strided(blank({300, 30}))};
  const auto receiving = world()->recvAnysource(received, 4);
  world()->send(sent, next, 4)->wait();
  receiving->wait();
  EXPECT_EQ(receiving->sourceRank(), before);
  EXPECT_TRUE(close(received[0], values_of(before, {300, 30})));

  for (const Tensor& inbox : {blank({300, 30}), strided(blank({300, 30}))}) {
    const Handle sending = send_async(strided(sent[0]), next, {.tag = -3});
    EXPECT_EQ(receive(inbox, kAnyRank, {.tag = -3}), before);
    synchronize(sending);
    EXPECT_TRUE(close(inbox, values_of(before, {300, 30})));
  }
}

TEST_F(ProcessGroups, RunDependentOpsOfTwoGroupsInOrder) {
  std::vector<int> reversed(size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const auto other = world()->new_group(reversed);
  const Tensor first = own({2000}), second = strided(own({20, 30}));
  for (int i = 0; i < 2; ++i) {
    add_up(*world(), first);
    add_up(*other, second);
  }
  other->barrier()->wait();
  world()->barrier()->wait();
  EXPECT_TRUE(close(first, size() * sum_of({2000})));
  EXPECT_TRUE(close(second, size() * sum_of({20, 30})));
}

TEST_F(ProcessGroups, CompleteFuturesWhoseCallbacksWaitForFurtherOps) {
  const Tensor tensor = strided(own({20, 30}));
  const auto again = [](c10::ivalue::Future& first) {
    const auto second = add_up(*world(), first.value().toTensorVector().front())->getFuture();
    second->wait();
    return second->value();
  };
  const auto last = add_up(*world(), tensor)->getFuture()->then(again, c10::ListType::ofTensors());
  last->wait();
  EXPECT_TRUE(close(last->value().toTensorVector().front(), size() * sum_of({20, 30})));
}

TEST_F(ProcessGroups, FollowTheCallersStreamWithoutBlockingTheHost) {
  if (backend_under_test() != "nccl") GTEST_SKIP() << "needs NCCL";
  const c10::impl::VirtualGuardImpl cuda(at::kCUDA);
  const Tensor values = own({30, 30}), sum = sum_of({30, 30});
  // A first launch or allocation may wait for the whole device, so it runs once without a gate.
  for (const bool is_gated : {false, true}) {
    for (const bool uses_future : {false, true}) {
      const Tensor tensor = blank({30, 30}), seen = blank({30, 30});
      cuda.getStream(device()).synchronize();
      c10::StreamGuard guard(cuda.getStreamFromGlobalPool(device()));
      const auto gate =
          is_gated ? std::make_unique<Gate>(detail::current_stream(device())) : nullptr;
      const auto work = add_up(*world(), tensor.copy_(values));
      guard.reset_stream(cuda.getStreamFromGlobalPool(device()));
      if (uses_future) {
        work->getFuture()->wait();
      } else {
        work->wait();
      }
      seen.copy_(tensor);
      allreduce(torch::zeros({1}), {.name = "all have launched"});
      EXPECT_TRUE(!gate || gate->open()) << "the host waited for the device";
      EXPECT_TRUE(close(seen, sum));
      cuda.getStream(device()).synchronize();
    }
  }
}

}  // namespace
}  // namespace halay::test
