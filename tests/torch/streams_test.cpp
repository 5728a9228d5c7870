// Tensors on a GPU, with LibTorch's streams and allocator.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tests/support/gpu.h"
#include "tests/torch/fixture.h"
#include "torch_ops/ops/core/launch.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using torch::Tensor;

// Long enough for a stream that waits for nothing to run ahead. Passing does not depend on it.
constexpr auto kHeadStart = 30ms;

class Streams : public testing::Test {
 protected:
  void SetUp() override {
    if (!uses_gpu()) GTEST_SKIP() << "needs a GPU";
  }

  static c10::impl::VirtualGuardImpl cuda() { return {at::kCUDA}; }
  static c10::Stream side_stream() { return cuda().getStreamFromGlobalPool(device()); }
  static void finish_current_stream() { cuda().synchronizeStream(cuda().getStream(device())); }

  // A barrier with a name, which ranks may reach in different places among their other ops.
  static void meet() { allreduce(torch::zeros({1}), {.name = "meet"}); }

  // A first launch or allocation may wait for the whole device, so a test runs once without gates.
  static std::unique_ptr<Gate> hold(const c10::Stream& stream, bool really) {
    const c10::StreamGuard guard(stream);
    return really ? std::make_unique<Gate>(detail::current_stream(device())) : nullptr;
  }

  static void release(std::unique_ptr<Gate> gate) {
    if (!gate) return;
    std::this_thread::sleep_for(kHeadStart);
    EXPECT_TRUE(gate->open()) << "the host waited for the device";
  }
};

TEST_F(Streams, DeviceIsTheLocalRanksAndBecomesCurrentOnAnyThread) {
  std::thread([] {
    const at::Device own = device();
    EXPECT_EQ(own, at::Device(at::kCUDA, static_cast<at::DeviceIndex>(gpu_index())));
    EXPECT_EQ(cuda().getDevice(), own);
  }).join();
  EXPECT_EQ(allreduce(values_of(rank(), {2})).device(), device());
}

TEST_F(Streams, OrderAnOpAfterItsSubmittersAndBeforeEachWaiters) {
  if (backend_under_test() == "pinned") GTEST_SKIP() << "there the host does wait";
  const Tensor own = values_of(rank(), {30, 30}), sum = values_of_all({30, 30}).sum(0);
  const c10::Stream producer = side_stream(), first = side_stream(), second = side_stream();
  for (const bool gated : {false, true}) {
    for (const bool transposed : {false, true}) {
      const Tensor memory = torch::zeros_like(own), tensor = transposed ? memory.t() : memory;
      const Tensor early = torch::zeros_like(own), late = torch::zeros_like(own);
      finish_current_stream();
      auto producing = hold(producer, gated), waiting = hold(first, gated);

      c10::StreamGuard guard(producer);
      tensor.copy_(own);
      const Handle handle = allreduce_async_(tensor, {.op = Sum});
      guard.reset_stream(first);
      early.copy_(synchronize(handle));
      guard.reset_stream(second);
      late.copy_(synchronize(handle));
      release(std::move(producing));
      release(std::move(waiting));

      EXPECT_TRUE(close(late, sum));
      guard.reset_stream(first);
      EXPECT_TRUE(close(early, sum));
    }
  }
}

TEST_F(Streams, KeepTensorsThatNobodyHoldsOrWaitsFor) {
  const c10::Stream side = side_stream();
  const Tensor own = values_of(rank(), {1000}), kept = own.clone();
  finish_current_stream();
  {
    const c10::StreamGuard guard(side);
    if (rank() != 0) meet();  // So rank 0's ops are still waiting when it lets go of them.
    allreduce_async(own.clone());
    allgather_async(own.clone());
    allreduce_async_(kept, {.op = Sum});
    if (rank() == 0) meet();
    barrier();
    allreduce(own);
    finish_current_stream();
  }
  EXPECT_TRUE(close(kept, values_of_all({1000}).sum(0)));
}

// LibTorch would copy a shared gradient on the default stream, which is held back here.
TEST_F(Streams, AccumulateOnASideStreamWhileAGradientIsOnItsWay) {
  const c10::Stream usual = cuda().getStream(device());
  const c10::StreamGuard guard(side_stream());
  for (const bool gated : {false, true}) {
    const Tensor weight = torch::zeros({1000}, device()).requires_grad_();
    const Tensor x = values_of(rank(), {1000}), mean = values_of_all({1000}).mean(0);
    torch::optim::SGD sgd({weight}, 1);
    DistributedOptimizer optimizer(sgd);
    finish_current_stream();
    if (rank() != 0) meet();  // So rank 0's first pass is still in flight during its second.
    auto gate = hold(usual, gated);
    for (int pass = 0; pass < 2; ++pass) (weight * x).sum().backward();
    release(std::move(gate));
    if (rank() == 0) meet();
    optimizer.step();
    EXPECT_TRUE(close(weight.detach(), -2 * mean, 1e-6));
  }
}

TEST_F(Streams, ReadAGradientOnAnotherStreamThanTheOptimizers) {
  const Tensor weight = torch::zeros({1000}, device()).requires_grad_();
  const Tensor x = values_of(rank(), {1000}), mean = values_of_all({1000}).mean(0);
  const Tensor own = torch::zeros_like(x), average = torch::zeros_like(x);
  torch::optim::SGD sgd({weight}, 1);
  DistributedOptimizer optimizer(sgd, {.overlap_bytes = SIZE_MAX});
  const c10::Stream usual = cuda().getStream(device()), side = side_stream();
  for (const bool gated : {false, true}) {
    (weight * x).sum().backward();
    finish_current_stream();
    const c10::StreamGuard guard(side);
    {
      auto gate = hold(usual, gated);
      weight.grad().data_ptr();  // A writable pointer, for which the gradient is copied.
      own.copy_(weight.grad());
      release(std::move(gate));
    }
    optimizer.synchronize();

    // The gradient was allocated on the other stream, and is freed before this one has read it.
    auto gate = hold(side, gated);
    average.copy_(weight.grad());
    optimizer.zero_grad();
    release(std::move(gate));
    EXPECT_TRUE(close(own, x));
    EXPECT_TRUE(close(average, mean, 1e-6));
  }
}

}  // namespace
}  // namespace halay::test
