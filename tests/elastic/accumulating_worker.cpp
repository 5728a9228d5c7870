// Accumulates gradients for a plain optimizer, whose steps Halay does not see, and commits after
// each batch. Of three ranks, rank 0 is killed inside an accumulation, and its successor joins in
// the same one. Each batch has the same rows at any size, so the weights are those of one process.

#include <halay/torch.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <thread>

namespace {

constexpr int kBatches = 12, kBatchesInStep = 4, kFatalBatch = 5;

struct Learner {
  Learner() {
    torch::manual_seed(0);
    model = torch::nn::Linear(3, 1);
    model->to(at::kDouble);
    sgd.emplace(model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.5));
  }

  void learn(int batch, int rank, int size) {
    if (batch % kBatchesInStep == 0) sgd->zero_grad();
    const torch::Tensor rows = torch::arange(18, at::kDouble).add(batch * 7).sin().view({6, 3});
    model(rows.chunk(size)[rank]).sub(1).square().mean().backward();
    if ((batch + 1) % kBatchesInStep != 0) return;
    for (const torch::Tensor& parameter : model->parameters()) {
      if (size > 1) halay::allreduce_(parameter.grad());
    }
    sgd->step();
  }

  torch::nn::Linear model = nullptr;
  std::optional<torch::optim::SGD> sgd;
};

void work() {
  Learner learner;
  int batch = 0;
  halay::elastic::State state;
  state.add("model", learner.model).add("sgd", *learner.sgd).add("batch", batch);
  halay::elastic::run(state, [&] {
    while (batch < kBatches) {
      if (batch == kFatalBatch && halay::size() == 3) {
        halay::barrier();  // All have committed.
        if (halay::rank() == 0) kill(getpid(), SIGKILL);
        halay::barrier();
      }
      while (batch == kFatalBatch + 1 && halay::size() < 3) {
        state.check_host_updates();
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
      learner.learn(batch++, halay::rank(), halay::size());
      state.commit();
    }
  });

  Learner twin;
  for (int each = 0; each < kBatches; ++each) twin.learn(each, 0, 1);
  const auto gap = (twin.model->weight - learner.model->weight).abs().max().item<double>();
  TORCH_CHECK(gap < 1e-12, "the weights are ", gap, " from those of one process");
  std::cout << "the weights are right\n";
}

}  // namespace

int main() try {
  halay::init();
  work();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
