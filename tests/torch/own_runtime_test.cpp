// The insides of torch_ops on Runtime objects of the test's own. The process-wide runtime is shut
// down meanwhile, so any use of it throws.

#include <halay/torch.h>

#include <future>
#include <optional>

#include "tests/support/errors.h"
#include "torch_ops/nn/sync_batch_norm.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/ops/core/sparse.h"
#include "torch_ops/optimizer/core/exposed.h"
#include "torch_ops/optimizer/replicas/broadcast.h"
#include "torch_ops/optimizer/replicas/check_replicas.h"
#include "torch_ops/optimizer/step/averager.h"
#include "torch_ops/optimizer/step/libtorch_optimizer.h"

namespace halay::test {
namespace {

using detail::Call;
using torch::Tensor;

// A weight that starts at zero, and whose gradient is `slope` in each step.
struct Learner {
  explicit Learner(Runtime& runtime, const OptimizerOptions& options = {},
                   detail::Codec codec = nullptr)
      : averager(runtime, local, options, std::move(codec)) {}

  void step(double slope) {
    averager.forget();
    sgd.zero_grad();
    (weight.sum() * slope).backward();
    averager.step([this](const auto& closure) { return sgd.step(closure); }, nullptr);
  }

  double value() const { return weight[0].item<double>(); }

  Tensor weight = torch::zeros({3}, at::kDouble).requires_grad_();
  torch::optim::SGD sgd{std::vector{weight}, 1.0};
  detail::LibTorchOptimizer local{sgd, NamedTensors()};
  detail::Averager averager;
};

class OwnRuntime : public testing::Test {
 protected:
  static void SetUpTestSuite() { shutdown(); }

  void TearDown() override {
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"shut down"}, [] { runtime(); }));
  }

  Runtime own;
  const int rank = own.place().rank;
  const int size = own.place().size;
  const double mean = (size + 1) / 2.0;  // Of rank + 1.
};

TEST_F(OwnRuntime, RunsOps) {
  const Tensor values = torch::full({size}, rank + 1, at::kDouble);
  for (const Collective collective : {Collective::Allreduce, Collective::Reducescatter}) {
    const Tensor result = run_op(own, Call(collective, ""), values, /*in_place=*/false);
    EXPECT_EQ(result.numel(), collective == Collective::Allreduce ? size : 1);
    EXPECT_DOUBLE_EQ(result[0].item<double>(), mean);
  }
  const Handle gather = launch_async(own, Call(AllgatherOptions{}), values, /*in_place=*/false);
  EXPECT_EQ(synchronize(gather).numel(), size * size);
  const Tensor sparse = synchronize(detail::launch_sparse_allreduce(own, values.to_sparse(), {}));
  EXPECT_NEAR(sparse.to_dense()[0].item<double>(), mean, 1e-12);
  EXPECT_EQ(synchronize(detail::broadcast_text(own, std::to_string(rank), 0, {})), "0");
  EXPECT_EQ(synchronize(detail::broadcast_pickled(own, rank, size - 1, {})).toInt(), size - 1);
}

// A source with a tensor, of an optimizer that is gone.
struct Exposure {
  Exposure(Runtime& runtime, int value) {
    torch::optim::SGD sgd(std::vector{torch::zeros({1})}, 1.0);
    const detail::LibTorchOptimizer local(sgd, NamedTensors());
    const detail::OptimizerContext context(runtime, OptimizerOptions{}, local,
                                           detail::Numbering::AtFirstVote);
    const auto promise = std::make_shared<std::promise<void>>();
    freed = promise->get_future();  // Ready once the promise is destroyed.
    exposed.emplace(context, "state", [promise, held = torch::tensor(value)](std::string_view) {
      return std::to_string(held.item<int>());
    });
  }

  std::string ask(int rank) const { return exposed.value().fetch(std::array{rank}, "").at(0); }
  bool is_freed(int seconds) const {
    return freed.wait_for(std::chrono::seconds(seconds)) == std::future_status::ready;
  }

  std::future<void> freed;
  std::optional<detail::Exposed> exposed;
};

TEST_F(OwnRuntime, KeepsAnExposedSourceUntilAllRanksHaveDestroyedTheirs) {
  for (int saver = 0; saver < size; ++saver) {
    Exposure first(own, rank), second(own, 10 + rank);
    if (rank != saver) first.exposed.reset();
    own.join();
    for (int other = 0; other < size && rank == saver; ++other) {
      if (other == rank) continue;
      EXPECT_EQ(first.ask(other), std::to_string(other));
      EXPECT_EQ(second.ask(other), std::to_string(10 + other));
    }
    first.exposed.reset();
    EXPECT_TRUE(first.is_freed(30));
    EXPECT_FALSE(second.is_freed(0));
  }
}

TEST_F(OwnRuntime, FreesAnExposedSourceThatAJoinedRankNeverMade) {
  if (rank != 1) {
    Exposure exposure(own, rank);
    exposure.exposed.reset();
    EXPECT_TRUE(exposure.is_freed(30));
  }
  own.join();
}

TEST_F(OwnRuntime, KeepsAnExposedSourceUntilTheRuntimeEnds) {
  auto other = std::make_unique<Runtime>();
  Exposure exposure(*other, rank);
  if (rank != 0) exposure.exposed.reset();
  for (int peer = 1; peer < size && rank == 0; ++peer) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_EQ(exposure.ask(peer), std::to_string(peer));
  }
  other.reset();
  if (rank == 0) {
    EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"shut down"}, [&] { exposure.ask(1); }));
    exposure.exposed.reset();
  }
  EXPECT_TRUE(exposure.is_freed(30));
}

TEST_F(OwnRuntime, RunsSyncBatchNorm) {
  const Tensor input = torch::full({2, 1}, rank + 1, at::kDouble).requires_grad_();
  const detail::BatchNormState layer{{}, {}, {}, {}, {}, std::nullopt, 1e-5};
  const Tensor output = sync_batch_norm(input, layer, {[&]() -> Runtime& { return own; }, {}});
  const double variance = (size * size - 1) / 12.0;
  EXPECT_NEAR(output[0].item<double>(), (rank + 1 - mean) / std::sqrt(variance + layer.eps), 1e-9);
  output.sum().backward();
  EXPECT_NEAR(input.grad()[0].item<double>(), 0, 1e-9);
}

TEST_F(OwnRuntime, AveragesGradientsWithEachExchange) {
  const detail::Codec unchanged = [](const Tensor& gradient) {
    return std::pair(gradient, detail::Decoder([](const Tensor& result) { return result; }));
  };
  Learner early(own, {.overlap_bytes = SIZE_MAX});
  Learner late(own, {.overlap_bytes = 0});
  Learner encoded(own, {}, unchanged);
  for (Learner* learner : {&early, &late, &encoded}) {
    for (int step = 0; step < 3; ++step) learner->step(rank + 1);
    EXPECT_DOUBLE_EQ(learner->value(), -3 * mean);
  }
  Learner adasum(own, {.op = Adasum});
  adasum.step(1);
  EXPECT_NEAR(adasum.value(), -1, 1e-9);
}

TEST_F(OwnRuntime, FindsAndMendsReplicasThatDiffer) {
  if (size == 1) GTEST_SKIP() << "needs other ranks";
  Learner learner(own);
  learner.weight.detach().fill_(rank);
  const NamedTensors named{{"weight", learner.weight}};
  const auto check = [&] { detail::check_replicas(own, named, {}); };
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"replicas differ"}, check));
  EXPECT_TRUE(fails(ErrorCode::Mismatch, {"replicas differ"}, [&] { learner.step(1); }));
  detail::broadcast_parameters(own, named, 0, {});
  EXPECT_NO_THROW(check());
}

TEST_F(OwnRuntime, UpdatesOnlyItsOwnOptimizersAfterAJoin) {
  Runtime other;
  Learner learner(own);
  Learner bystander(other);
  bystander.step(1);
  bystander.weight.detach().fill_(rank);
  for (int step = 0; step <= rank; ++step) learner.step(1);
  own.join();
  EXPECT_NO_THROW(detail::check_replicas(own, {{"weight", learner.weight}}, {}));
  EXPECT_EQ(bystander.value(), rank);
}

// The numbers are part of the ops' names, so they must not depend on what other runtimes do.
TEST_F(OwnRuntime, NumbersItsOptimizersByItself) {
  const auto next_suffix = [](Runtime& runtime) {
    torch::optim::SGD sgd(std::vector{torch::zeros({1})}, 1.0);
    const detail::LibTorchOptimizer local(sgd, NamedTensors());
    return detail::OptimizerContext(runtime, OptimizerOptions(), local, detail::Numbering::AtOnce)
        .suffix;
  };
  std::optional<Runtime> other(std::in_place);
  EXPECT_EQ(next_suffix(own), "");
  EXPECT_EQ(next_suffix(*other), "");
  EXPECT_EQ(next_suffix(own), "#2");
  other.emplace();  // At the same address.
  EXPECT_EQ(next_suffix(*other), "");
}

}  // namespace
}  // namespace halay::test
