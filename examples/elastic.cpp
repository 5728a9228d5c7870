// Keeps training while ranks come and go. Start it as below, and kill a process that it names:
//
//   halayrun -np 3 --min-np 2 halay-elastic

#include <halay/torch.h>
#include <unistd.h>

#include "examples/program.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kSamples = 4096, kBatch = 16;

torch::Tensor loss_on(nn::Sequential& model, const torch::Tensor& x) {
  return torch::mse_loss(model->forward(x), x.sum(1, true).div(2).sin());
}

void train(std::uint64_t epochs) {
  // A newcomer does all this while the others train.
  torch::manual_seed(0);
  const torch::Tensor rows = torch::randn({kSamples, 8});
  nn::Sequential model(nn::Linear(8, 64), nn::Tanh(), nn::Linear(64, 1));
  const torch::Device device = halay::device();
  model->to(device);
  halay::Distributed<torch::optim::AdamW> optimizer(model, 0.01);
  torch::optim::StepLR scheduler(optimizer, /*step_size=*/10, /*gamma=*/0.8);
  halay::elastic::Sampler sampler(kSamples);
  std::int64_t step = 0;

  halay::elastic::State state;
  state.add("model", model).add("optimizer", optimizer).add("scheduler", scheduler);
  state.add("sampler", sampler).add("step", step);

  // It is called again after each change, with the state of the last commit.
  halay::elastic::run(state, [&] {
    std::cout << c10::str("rank ", halay::rank(), " of ", halay::size(), " is process ", getpid(),
                          ", and starts after step ", step, '\n')
              << std::flush;
    auto loader = torch::data::make_data_loader(
        torch::data::datasets::TensorDataset(rows).map(
            torch::data::transforms::Stack<torch::data::TensorExample>()),
        sampler, kBatch);
    while (sampler.epoch() < epochs) {
      for (const auto& batch : *loader) {
        optimizer.zero_grad();
        loss_on(model, batch.data.to(device)).backward();
        optimizer.step();
        ++step;
        sampler.record_batch(batch.data.size(0));
        state.commit();
      }
      scheduler.step();
      sampler.next_epoch();
      const torch::NoGradGuard no_grad;
      root_output() << "epoch " << sampler.epoch() << ": loss "
                    << loss_on(model, rows.to(device)).item<float>() << '\n'
                    << std::flush;
    }
  });
}

}  // namespace

int main(int argc, char** argv) {
  std::int64_t epochs = 500;
  const std::vector<cli::Option> table{{"--epochs", cli::positive(epochs), "Passes over the data"}};
  const cli::Program program{"halay-elastic",
                             "Trains a small net, and goes on when ranks come and go.",
                             {{"Options", table}}};
  return run_program(argc, argv, program, [&] { train(epochs); });
}
