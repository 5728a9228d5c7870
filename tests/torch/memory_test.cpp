// Tensors whose memory is freed or moved while an op needs it. These also run under
// AddressSanitizer.

#include "tests/torch/fixture.h"

namespace halay::test {
namespace {

using torch::Tensor;

constexpr std::int64_t kCount = 50'000;

// Rank 0 starts the op and runs `meanwhile` before any other rank has submitted it.
Handle start_late(const std::function<Handle()>& start, const std::function<void()>& meanwhile) {
  if (rank() != 0) barrier({"late"});
  Handle handle = start();
  if (rank() != 0) return handle;
  meanwhile();
  const std::vector junk{torch::full({kCount}, 777.0), torch::full({kCount}, 777.0)};
  barrier({"late"});
  return handle;
}

using Change = std::function<void(Tensor&)>;

const std::vector<Change>& moves() {
  static const std::vector<Change> all{[](Tensor& x) { x.resize_({4 * kCount}); },
                                       [](Tensor& x) {
                                         x.storage().set_data_ptr_noswap({nullptr, at::kCPU}),
                                             x.storage().set_nbytes(0);
                                       },
                                       [](Tensor& x) {
                                         const Tensor clone = x._lazy_clone();
                                         x.mutable_data_ptr();
                                       }};
  return all;
}

TEST(Memory, OfAnInputOutlivesItsTensor) {
  std::vector<Change> changes = moves();
  changes.emplace_back([](Tensor& x) { x.reset(); });
  changes.emplace_back([](Tensor& x) { x.set_data(torch::zeros({1})); });
  for (const Change& change : changes) {
    for (const bool shared_lazily : {false, true}) {
      Tensor x = own({kCount}).cpu().clone(), clone = shared_lazily ? x._lazy_clone() : Tensor();
      Handle second;
      const Handle first = start_late(
          [&] {
            second = allgather_async(x);
            return allreduce_async(x, {.op = Sum});
          },
          [&] { clone.reset(), change(x); });
      EXPECT_TRUE(close(synchronize(first), sum_of({kCount}).cpu()));
      EXPECT_TRUE(close(synchronize(second), values_of_all({kCount}).cpu().flatten()));
    }
  }
}

TEST(Memory, ThatMovesUnderAnOpInPlaceIsAnErrorOnThatRankAlone) {
  for (const Change& move : moves()) {
    for (const bool grouped : {false, true}) {
      Tensor x = own({kCount}).cpu().clone();
      const Handle handle = start_late(
          [&] {
            return grouped ? grouped_allreduce_async_({torch::ones({1}), x}, {.op = Sum}).op
                           : allreduce_async_(x, {.op = Sum});
          },
          [&] { move(x); });
      for (int again = 0; again < 2; ++again) {
        if (rank() == 0) {
          EXPECT_TRUE(
              fails(ErrorCode::InvalidUsage, {"got other memory"}, [&] { synchronize(handle); }));
        } else {
          synchronize(handle);
          EXPECT_TRUE(close(x, sum_of({kCount}).cpu()));
        }
      }
    }
  }
}

TEST(Memory, ThatIsSharedIsReducedInPlaceThroughAView) {
  const Tensor whole = empty_shared({2, kCount}).copy_(own({2, kCount}).cpu());
  EXPECT_TRUE(in_shared_memory(whole[1]));
  allreduce_(whole[1], {.op = Sum});
  EXPECT_TRUE(close(whole[0], own({2, kCount}).cpu()[0]));
  EXPECT_TRUE(close(whole[1], sum_of({2, kCount}).cpu()[1]));
  EXPECT_TRUE(close(allgather(whole[0]), values_of_all({2, kCount}).cpu().select(1, 0).flatten()));
}

TEST(Memory, ThatIsSharedOutlivesItsTensorToo) {
  for (const Change& change : moves()) {
    Tensor x = move_to_shared_(own({kCount}).cpu().clone());
    const Handle handle = start_late([&] { return allgather_async(x); }, [&] { change(x); });
    EXPECT_TRUE(close(synchronize(handle), values_of_all({kCount}).cpu().flatten()));
  }
}

TEST(Memory, ThatCannotBeSharedIsRefused) {
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"empty_shared", "on the CPU"},
                    [] { empty_shared({1}, torch::kMeta); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"negative"}, [] { empty_shared({2, -1}); }));
  float value = 0;
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"cannot move"},
                    [&] { move_to_shared_(torch::from_blob(&value, {1})); }));
}

TEST(Memory, OnAGpuCannotBeResizedUntilTheOpIsSynchronized) {
  if (!uses_gpu()) GTEST_SKIP() << "needs a GPU";
  const Tensor x = own({kCount});
  const Handle first = allreduce_async(x), second = allreduce_async(x);
  synchronize(first);
  EXPECT_FALSE(x.storage().resizable());
  synchronize(second);
  EXPECT_TRUE(x.storage().resizable());
}

TEST(Memory, ThatIsGoneAlreadyIsRefused) {
  Tensor x = torch::ones({kCount});
  moves()[1](x);
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"storage has been freed"}, [&] { allreduce(x); }));
}

TEST(Memory, OfAGradientOutlivesZeroGradAndTheNextStep) {
  const Tensor weight = torch::zeros({kCount}).requires_grad_(), x = own({kCount}).cpu();
  Distributed<torch::optim::SGD> optimizer({weight}, 1, {.overlap_bytes = SIZE_MAX});
  const auto backward = [&] {
    optimizer.zero_grad();
    (weight * x).sum().backward();
  };
  backward();
  optimizer.step();
  backward();
  const auto start = [](const Tensor& gradient) {
    return allreduce_async(gradient, {.name = "norm", .op = Sum});
  };
  Handle handle = rank() == 0 ? start(weight.grad()) : Handle();
  backward();
  optimizer.step();
  if (rank() != 0) handle = start(x);
  EXPECT_TRUE(close(synchronize(handle), sum_of({kCount}).cpu()));
}

TEST(Memory, OfAGradientNeverMovesAndEndsWithItsParameter) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  {
    const Tensor weight = torch::zeros({kCount}, test_device()).requires_grad_();
    weight.mutable_grad() = torch::zeros_like(weight);
    storage = weight.grad().storage().getWeakStorageImpl();
    const void* address = weight.grad().const_data_ptr();
    Distributed<torch::optim::SGD> optimizer({weight}, 1, {.op = Sum, .overlap_bytes = SIZE_MAX});
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad(/*set_to_none=*/false);
      (weight * own({kCount}, step)).sum().backward();
      optimizer.step();
      EXPECT_EQ(weight.grad().const_data_ptr(), address);
      EXPECT_TRUE(close(weight.grad(), sum_of({kCount}, step)));
    }
    if (rank() == 0) weight.sum().backward();  // A bucket that the others never send.
  }
  EXPECT_TRUE(storage->expired());
}

}  // namespace
}  // namespace halay::test
