// What a training step asks of an emulated GPU, once the buckets are laid out.

#include "benchmarks/workloads.h"
#include "tests/gpu/emulator/emulator.h"
#include "tests/support/gpu.h"
#include "tests/torch/fixture.h"
#include "torch_ops/ops/core/stream.h"

namespace halay::test {
namespace {

using emulator::count_calls;
using torch::Tensor;

// Its backward is one copy, so nothing of the model waits for the device.
struct HandOver : torch::autograd::Function<HandOver> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& before,
                        const Tensor& /*parameter*/, const Tensor& gradient) {
    context->saved_data["gradient"] = gradient;
    return before.view_as(before);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& incoming) {
    return {incoming[0], context->saved_data["gradient"].toTensor().clone(), {}};
  }
};

// Its weights become the last gradients, again by copies alone.
struct TakeGradient : torch::optim::SGD {
  using SGD::SGD;
  Tensor step(LossClosure /*closure*/) override {
    for (const Tensor& each : param_groups()[0].params()) each.detach().copy_(each.grad());
    return {};
  }
};

struct Trainer {
  // In the order of backward.
  explicit Trainer(const std::vector<Tensor>& like, const OptimizerOptions& options = {})
      : optimizer(TakeGradient(std::vector<Tensor>(), 1), options) {
    for (const Tensor& each : like) {
      parameters().insert(parameters().begin(), torch::zeros_like(each, device()).requires_grad_());
      gradients.insert(gradients.begin(), torch::full_like(each, rank() + 1).to(device()));
      bytes += static_cast<std::int64_t>(each.nbytes());
    }
    for (int i = 0; i < 3; ++i) step(), finish();
  }

  std::vector<Tensor>& parameters() { return optimizer.param_groups()[0].params(); }

  void step() {
    optimizer.zero_grad();
    Tensor x = seed;
    for (std::size_t i = 0; i < gradients.size(); ++i)
      x = HandOver::apply(x, parameters()[i], gradients[i]);
    x.backward(seed);
    optimizer.step();
  }

  void finish() {
    for (const Tensor& each : {parameters().front(), parameters().back()}) {
      const Tensor values = each.detach().cpu();
      EXPECT_TRUE(close(values, torch::full_like(values, (size() + 1) / 2.0), 1e-3));
    }
  }

  Tensor seed = torch::ones({}, device());
  std::vector<Tensor> gradients;
  std::int64_t bytes = 0;
  Distributed<TakeGradient> optimizer;
};

class SteadyState : public testing::Test {
 protected:
  void SetUp() override {
    if (backend_under_test() != "nccl") GTEST_SKIP() << "through the host, a step does wait";
  }

  static int count(std::initializer_list<const char*> functions) {
    int calls = 0;
    for (const char* function : functions) calls += count_calls(function);
    return calls;
  }
};

TEST_F(SteadyState, NeverWaitsOrAllocatesAndHoldsTwiceTheGradientsHoweverFarTheHostIsAhead) {
  constexpr int kSteps = 12, kParameters = 4;
  for (const OptimizerOptions& options : std::vector<OptimizerOptions>{
           {}, {.compression = Compression::Fp16}, {.overlap_bytes = 0}}) {
    Trainer trainer(std::vector(kParameters, torch::empty({100'000})), options);
    const auto costly = [] {
      return count({"cudaStreamSynchronize", "a copy to pageable memory", "cudaMalloc", "cudaFree",
                    "cudaMallocHost", "cudaEventCreateWithFlags", "a thread of NCCL"});
    };
    const int costly_before = costly(), allocations = count_calls("cudaMallocAsync");
    const std::int64_t others = emulator::take_torch_memory().now;
    Gate gate(detail::current_stream(device()));
    for (int step = 0; step < kSteps; ++step) trainer.step();
    EXPECT_TRUE(gate.open()) << "the host waited for the device";
    EXPECT_EQ(costly(), costly_before);
    EXPECT_EQ(count_calls("cudaMallocAsync") - allocations, kSteps * kParameters)
        << "only the model's";
    EXPECT_EQ(emulator::take_torch_memory().peak, others);
    trainer.finish();
  }
}

TEST_F(SteadyState, KeepsOneBucketsWorthBesideTheGradients) {
  const std::int64_t before = emulator::take_torch_memory().now;
  const Trainer trainer(std::vector(4, torch::empty({100'000})));
  const std::int64_t of_the_model = 2 * trainer.bytes;  // The weights, and what backward copies.
  EXPECT_LE(emulator::take_torch_memory().peak - before - of_the_model, 2 * trainer.bytes + 4096);
}

TEST_F(SteadyState, OfResNet50HasTheSameFewCallsOfNcclWhateverTheTiming) {
  if (size() != 2) GTEST_SKIP() << "takes long";
  std::vector<Tensor> like;
  for (const bench::Workload& workload : bench::all_workloads()) {
    if (workload.name != "resnet50") continue;
    for (const std::int64_t count : std::get<bench::TensorList>(workload.what).counts)
      like.push_back(torch::empty({count}));
  }
  ASSERT_EQ(like.size(), 161);
  Trainer trainer(like);
  std::set<std::uint64_t> hashes;
  for (int step = 0; step < 3; ++step) {
    emulator::take_hash_of_launches();
    const int before = count_calls("a launch of NCCL"), kernels = count_calls("cudaLaunchKernelEx");
    if (rank() == step) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    trainer.step();
    trainer.finish();
    EXPECT_EQ(count_calls("a launch of NCCL") - before, 5);
    EXPECT_EQ(count_calls("cudaLaunchKernelEx"), kernels) << "a bucket is reduced where it lies";
    hashes.insert(emulator::take_hash_of_launches());
  }
  EXPECT_EQ(hashes.size(), 1);
}

TEST_F(SteadyState, CopiesAChannelsLastGradientNoMoreOftenThanAnother) {
  const auto copies = [](at::MemoryFormat format) {
    Trainer trainer({torch::empty({8, 4, 3, 3}, {}, format)}, {.check_replicas = false});
    const int before = count({"a copy of LibTorch", "cudaLaunchKernelEx"});
    trainer.step();
    EXPECT_TRUE(trainer.parameters()[0].grad().is_contiguous(format));
    return count({"a copy of LibTorch", "cudaLaunchKernelEx"}) - before;
  };
  // By backward, into the bucket, out of it, and by the update.
  EXPECT_EQ(copies(at::MemoryFormat::Contiguous), 4);
  EXPECT_EQ(copies(at::MemoryFormat::ChannelsLast), 4);
}

TEST_F(SteadyState, TakesScratchMemoryFromLibTorchsAllocator) {
  const auto elsewhere = [] {
    return count_calls("cudaMallocAsync") - count_calls("LibTorch's allocator");
  };
  const Tensor x = own({1000});
  const int before = elsewhere(), from_torch = count_calls("LibTorch's allocator");
  allreduce_(x, {.op = Adasum});
  EXPECT_GT(count_calls("LibTorch's allocator"), from_torch);
  if (rank() == 0) allreduce_(x);
  join();
  EXPECT_EQ(elsewhere(), before);
}

TEST_F(SteadyState, OfSyncBatchNormUsesTheFusedKernels) {
  const auto kernels = {"batch_norm_stats", "batch_norm_gather_stats_with_counts",
                        "batch_norm_elemt", "batch_norm_backward_reduce",
                        "batch_norm_backward_elemt"};
  SyncBatchNorm layer(torch::nn::BatchNormOptions(3));
  layer->to(device());
  const int before = count(kernels);
  layer(own({4, 3, 2}).requires_grad_()).square().sum().backward();
  EXPECT_EQ(count(kernels) - before, std::ssize(kernels));
}

}  // namespace
}  // namespace halay::test
