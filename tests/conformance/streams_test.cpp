// What only GPUs have: streams, a fusion buffer, and a choice of device.

#include <cuda_runtime_api.h>

#include <thread>

#include "tests/conformance/fixture.h"
#include "tests/support/gpu.h"
#include "tests/support/ranks.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using enum DataType;

constexpr std::int64_t kCount = 1000;
// Long enough for a stream that waits for nothing to run ahead. Passing does not depend on it.
constexpr auto kHeadStart = 30ms;

class Streams : public Conformance {
 protected:
  void SetUp() override {
    if (!on_gpu()) GTEST_SKIP() << "needs a GPU";
    // The first op of a kind may wait for the device, while NCCL connects.
    for (const Signature& signature : signatures()) {
      Op first = start_small("", signature, 0);
      ASSERT_TRUE(is_right(first, 0));
    }
  }

  static std::vector<Signature> signatures() {
    return {allreduce_of(Float32, {kCount}, Sum), allreduce_of(Int16, {kCount}, Sum),
            broadcast_of(Float32, {kCount}, size() - 1)};
  }

  static Bytes own_bytes(DataType dtype) {
    return encode(dtype, small_numbers(dtype, rank(), kCount, 1));
  }

  static Request in_place(Signature signature, const Buffer& buffer, void* stream) {
    signature.device = DeviceKind::Cuda;
    return {.signature = std::move(signature),
            .input = buffer.data(),
            .output = buffer.data(),
            .device_index = gpu_index(),
            .stream = stream};
  }
};

INSTANTIATE_TEST_SUITE_P(Gpu, Streams, testing::Values(Tuning::Default));

TEST_P(Streams, RunAnOpAfterItsProducerAndBeforeItsConsumer) {
  static void *const producer = make_stream(), *const consumer = make_stream();
  for (const Signature& signature : signatures()) {
    const Bytes own = own_bytes(signature.dtype), expected = start("", signature, own).bytes();
    const Buffer source(own), tensor(own.size()), copy(own.size());
    copy.read();  // All three are filled.

    Gate gate(producer);
    copy_on_gpu(tensor.data(), source.data(), own.size(), producer);
    Work work = runtime().submit(in_place(signature, tensor, producer));
    if (backend_under_test() == "pinned") {
      std::this_thread::sleep_for(kHeadStart);
      EXPECT_FALSE(work.poll());
      gate.open();
    }
    work.wait(consumer);
    copy_on_gpu(copy.data(), tensor.data(), own.size(), consumer);
    std::this_thread::sleep_for(kHeadStart);
    EXPECT_TRUE(gate.open()) << "the host waited for the device";

    Bytes result(own.size());
    download(result.data(), copy.data(), result.size(), consumer);
    EXPECT_TRUE(result == expected) << "the op did not run between its producer and its consumer";
  }
}

// Rank 0 holds the first op back, so on the others its kernel is waiting when the second comes.
TEST_P(Streams, KeepTheOpsOfDifferentSetsInOneOrder) {
  if (size() < 3 || backend_under_test() != "nccl")
    GTEST_SKIP() << "needs NCCL and a subset of two";
  static void *const held = make_stream(), *const free = make_stream();
  const ProcessSet set = runtime().add_process_set({1, 2});
  Signature in_set = signatures().front();
  in_set.process_set = set.id();
  const Bytes ones = encode(Float32, std::vector<Number>(kCount, 1));
  // Once a barrier has passed, all ranks have submitted the op before it, however late they were.
  const auto let_kernels_start = [&] {
    runtime().run({.signature = {.collective = Collective::Barrier}});
    std::this_thread::sleep_for(kHeadStart);
  };
  // On a busy machine a kernel may take longer to start, so it tries several times.
  for (const bool gated : {false, true, true, true, true}) {
    const Buffer first(ones), second(ones);
    second.read();
    std::optional<Gate> gate;
    if (gated && rank() == 0) gate.emplace(held);
    Work of_all = runtime().run(in_place(signatures().front(), first, held));
    if (gated) let_kernels_start();
    if (set.included()) runtime().run(in_place(in_set, second, free)).wait(test_stream());
    if (gated) let_kernels_start();
    EXPECT_TRUE(!gate || gate->open()) << "the host waited for the device";
    of_all.wait(test_stream());
    EXPECT_EQ(decode(Float32, first.read()).back(), Number(size()));
    EXPECT_EQ(decode(Float32, second.read()).back(), Number(set.included() ? 2 : 1));
  }
  runtime().remove_process_set(set);
}

TEST_P(Streams, HoldTensorsUntilTheDeviceIsDone) {
  static void* const producer = make_stream();
  for (const bool waited : {false, true}) {
    if (waited && backend_under_test() == "pinned") continue;
    const Signature signature = signatures().front();
    const Bytes own = own_bytes(Float32), expected = start("", signature, own).bytes();
    const Buffer tensor(own);
    tensor.read();
    const auto released_on = std::make_shared<std::atomic<int>>(-1);

    Gate gate(producer);
    {
      Request request = in_place(signature, tensor, producer);
      request.owner = std::shared_ptr<void>(&gate, [released_on](void*) {
        int device = -2;
        cudaGetDevice(&device);
        *released_on = device;
      });
      Work work = runtime().submit(request);
      if (waited) work.wait(producer);
    }
    std::this_thread::sleep_for(kHeadStart);
    ASSERT_EQ(*released_on, -1) << "a tensor was let go before the device was done";
    EXPECT_TRUE(gate.open());
    // No call that could drive the engine.
    while (*released_on == -1) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(*released_on, gpu_index());
    EXPECT_TRUE(tensor.read() == expected);
  }
}

// A caching allocator hands out memory that earlier work on the caller's stream still writes.
TEST_P(Streams, GatherIntoMemoryOnlyOnceTheCallersStreamHasLeftIt) {
  for (void* const stream : {make_stream(), static_cast<void*>(cudaStreamPerThread)}) {
    const Signature signature = allgather_of(Float32, {kCount});
    const Bytes own = own_bytes(Float32), expected = start("", signature, own).bytes();
    const Buffer input(own), junk(expected.size()), recycled(expected.size());
    recycled.read();

    std::atomic<int> stage = 0;
    Request request = in_place(signature, input, stream);
    request.allocate = [&](std::size_t) {
      while (stage == 0) std::this_thread::yield();
      stage = 2;
      return recycled.data();
    };
    Work work = runtime().submit(request);
    Gate gate(stream);
    copy_on_gpu(recycled.data(), junk.data(), expected.size(), stream);
    stage = 1;
    while (stage == 1) std::this_thread::sleep_for(1ms);  // So the engine's thread allocates.
    std::this_thread::sleep_for(kHeadStart);
    EXPECT_TRUE(gate.open());
    work.wait(stream);
    Bytes result(expected.size());
    download(result.data(), recycled.data(), result.size(), stream);
    EXPECT_TRUE(result == expected);
  }
}

TEST_P(Streams, CarryAnyNumberOfTensorsInOneBatch) {
  // The last rank comes when the others have submitted all, so that many are decided at once.
  const Request fence{.name = "fence", .signature = {.collective = Collective::Barrier}};
  if (rank() == size() - 1) runtime().run(fence);
  std::vector<Op> ops;
  ops.reserve(700);
  for (unsigned i = 0; i < 700; ++i) {
    ops.push_back(start_small("", allreduce_of(Float32, {1 + i % 37}, Average), i));
  }
  if (rank() != size() - 1) runtime().run(fence);
  for (unsigned i = 0; i < ops.size(); ++i) EXPECT_TRUE(is_right(ops[i], i));
}

TEST_P(Streams, CarryTensorsThatOutgrowTheRuntimesBuffers) {
  constexpr std::size_t kLong = 4'500'001;
  const auto ramp = [](std::int64_t factor, std::int64_t offset) {
    std::vector<std::int64_t> values(kLong);
    for (std::size_t i = 0; i < kLong; ++i)
      values[i] = factor * static_cast<std::int64_t>(i) + offset;
    return bytes_of(values);
  };
  const Bytes own = ramp(1, 2L * rank());
  const std::vector<std::int64_t> shape{kLong};
  EXPECT_TRUE(start("", allreduce_of(Int64, shape, Sum), own, Into::Other).bytes() ==
              ramp(size(), size() * (size() - 1L)));
  EXPECT_TRUE(start("", allreduce_of(Int64, shape, Average), own).bytes() == ramp(1, size() - 1));
  EXPECT_TRUE(start("", broadcast_of(Int64, shape, 0), own).bytes() == ramp(1, 0));
}

TEST_P(Streams, RefuseASecondGpuAndAGraphCapture) {
  const Buffer tensor(own_bytes(Float32));
  Request request = in_place(signatures().front(), tensor, test_stream());
  request.name = "w";
  request.device_index = gpu_index() + 1;
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument,
            {"\"w\"", "this rank works on GPU " + std::to_string(gpu_index()), "halay::device()"},
            [&] { runtime().submit(request); }));

  auto* const stream = static_cast<cudaStream_t>(make_stream());
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), cudaSuccess);
  EXPECT_TRUE(fails(ErrorCode::InvalidArgument, {"CUDA graph"},
                    [&] { runtime().submit(in_place(signatures().front(), tensor, stream)); }));
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);

  Op after = start_small("", signatures().front(), 2);
  EXPECT_TRUE(is_right(after, 2));
}

TEST_P(Streams, LeaveTheCaptureOfAnotherStreamAlone) {
  static void* const producer = make_stream();
  static auto* const captured = static_cast<cudaStream_t>(make_stream());
  const Bytes own = own_bytes(Float32), expected = start("", signatures().front(), own).bytes();
  const Buffer tensor(own);
  tensor.read();
  Gate gate(producer);
  Work work = runtime().submit(in_place(signatures().front(), tensor, producer));

  ASSERT_EQ(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal), cudaSuccess);
  std::this_thread::sleep_for(kHeadStart);  // The runtime polls the op's events,
  barrier();                                // also on this thread.
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(captured, &graph), cudaSuccess);
  EXPECT_TRUE(gate.open());
  work.wait(test_stream());
  EXPECT_EQ(tensor.read(), expected);
}

TEST_P(Streams, AllocateAndFreeTensorsWithoutSpoilingACapture) {
  static auto* const captured = static_cast<cudaStream_t>(make_stream());
  const Signature signature = allgather_of(Float32, {kCount});
  const Bytes own = own_bytes(Float32), expected = start("", signature, own).bytes();
  const Buffer input(own);
  input.read();

  std::atomic<bool> is_capturing = false, has_freed = false;
  std::shared_ptr<std::byte> result;
  Request request = in_place(signature, input, test_stream());
  request.allocate = [&](std::size_t bytes) {
    while (!is_capturing) std::this_thread::yield();
    result = allocate_on_gpu(bytes, std::byte{0});
    return result.get();
  };
  request.owner = {nullptr, [&, memory = allocate_on_gpu(1, std::byte{0})](void*) mutable {
                     memory = nullptr;
                     has_freed = true;
                   }};
  Work work = runtime().submit(request);
  request.owner = nullptr;

  EXPECT_EQ(cudaStreamBeginCapture(captured, cudaStreamCaptureModeGlobal), cudaSuccess);
  is_capturing = true;
  while (!has_freed) std::this_thread::sleep_for(1ms);
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(captured, &graph), cudaSuccess);
  work.wait(test_stream());
  Bytes gathered(expected.size());
  download(gathered.data(), result.get(), gathered.size(), test_stream());
  EXPECT_TRUE(gathered == expected);
}

TEST_P(Streams, NameTheRankWhoseTensorIsOnTheCpu) {
  if (size() == 1) GTEST_SKIP() << "one rank cannot disagree";
  Bytes own = own_bytes(Float32);
  const Buffer tensor(own);
  const Request on_cpu{
      .signature = signatures().front(), .input = own.data(), .output = own.data()};
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"rank 0 has device cpu", "cuda"}, [&] {
    runtime().run(rank() == 0 ? on_cpu : in_place(on_cpu.signature, tensor, test_stream()));
  }));
}

TEST_P(Streams, KeepCpuOpsGoingWhileTheDeviceIsBusy) {
  static void* const producer = make_stream();
  const Bytes own = own_bytes(Float32), expected = start("", signatures().front(), own).bytes();
  const Buffer tensor(own);
  tensor.read();
  Gate gate(producer);
  Work work = runtime().submit(in_place(signatures().front(), tensor, producer));
  Bytes on_cpu = own;
  runtime().run(
      {.signature = signatures().front(), .input = on_cpu.data(), .output = on_cpu.data()});
  EXPECT_TRUE(gate.open());
  work.wait(test_stream());
  EXPECT_TRUE(on_cpu == expected && tensor.read() == expected);
}

}  // namespace
}  // namespace halay::test
