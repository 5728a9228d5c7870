// Saves checkpoints atomically, and resumes from the last one. However often it is interrupted, it
// ends with the bits of an unbroken run on as many ranks. Only rank 0 needs to see the file.

#include <fcntl.h>
#include <halay/torch.h>
#include <unistd.h>

#include <filesystem>

#include "examples/program.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kSamples = 512, kBatch = 16;

struct Options {
  std::string checkpoint;
  std::int64_t steps = 200;
  std::int64_t every = 25;
};

void flush_to_disk(const std::filesystem::path& path) {
  const int file = open(path.c_str(), O_RDONLY);
  const int error = file < 0 || fsync(file) != 0 ? errno : 0;
  if (file >= 0) close(file);
  if (error != 0) throw std::system_error(error, std::generic_category(), path.string());
}

// The old file stays whole until the new one is on the disk, and a rename swaps them in one step.
void save(const std::string& path, const nn::Module& model,
          const torch::optim::Optimizer& optimizer, std::int64_t step) {
  torch::serialize::OutputArchive archive, weights, state;
  model.save(weights);
  optimizer.save(state);
  archive.write("model", weights);
  archive.write("optimizer", state);
  archive.write("step", step);
  archive.write("ranks", halay::size());
  const std::string partial = path + ".partial";
  archive.save_to(partial);
  flush_to_disk(partial);
  std::filesystem::rename(partial, path);
  flush_to_disk(std::filesystem::absolute(path).parent_path());
}

// Returns the number of steps that have been taken.
std::int64_t load(const std::string& path, nn::Module& model,
                  torch::optim::Optimizer& optimizer) try {
  if (!std::filesystem::exists(path)) return 0;
  torch::serialize::InputArchive archive, weights, state;
  c10::IValue step, ranks;
  archive.load_from(path, halay::device());
  archive.read("model", weights);
  archive.read("optimizer", state);
  archive.read("step", step);
  archive.read("ranks", ranks);
  TORCH_CHECK(ranks.toInt() == halay::size(), "it is from a run on ", ranks.toInt(), " ranks");
  model.load(weights);
  optimizer.load(state);
  return step.toInt();
} catch (const c10::Error& error) {
  throw std::runtime_error("cannot resume from " + path + ": " + error.what_without_backtrace());
}

void train(const Options& options) {
  torch::manual_seed(0);
  const torch::Tensor rows = torch::randn({kSamples, 8});
  nn::Sequential model(nn::Linear(8, 32), halay::SyncBatchNorm(32), nn::Tanh(), nn::Dropout(0.1),
                       nn::Linear(32, 1));
  const torch::Device device = halay::device();
  model->to(device);
  halay::Distributed<torch::optim::AdamW> optimizer(model);

  std::int64_t step = halay::rank() == 0 ? load(options.checkpoint, *model, optimizer) : 0;
  step = halay::broadcast(step, /*root=*/0);
  halay::broadcast_parameters(model);
  halay::broadcast_optimizer_state(optimizer);
  root_output() << "starting after step " << step << '\n' << std::flush;

  // The order of the data, the learning rate and the dropout all follow from the step.
  halay::DistributedSampler sampler(kSamples);
  const auto epoch_steps = static_cast<std::int64_t>((sampler.size() + kBatch - 1) / kBatch);
  sampler.set_epoch(step / epoch_steps, step % epoch_steps * kBatch);
  auto loader = torch::data::make_data_loader(
      torch::data::datasets::TensorDataset(rows).map(
          torch::data::transforms::Stack<torch::data::TensorExample>()),
      sampler, kBatch);
  while (step < options.steps) {
    for (const auto& batch : *loader) {
      if (step == options.steps) break;
      torch::manual_seed(step * halay::size() + halay::rank());
      optimizer.param_groups()[0].options().set_lr(0.02 / std::sqrt(step + 1));
      const torch::Tensor x = batch.data.to(device);
      optimizer.zero_grad();
      torch::mse_loss(model->forward(x), x.sum(1, true).sin()).backward();
      optimizer.step();
      if (++step % options.every != 0 || halay::rank() != 0) continue;
      save(options.checkpoint, *model, optimizer, step);
      root_output() << "saved step " << step << '\n' << std::flush;
    }
  }

  halay::check_replicas(model);
  model->eval();
  const torch::Tensor x = rows.to(device);
  root_output()
      << "final loss " << std::setprecision(9)
      << torch::mse_loss(model->forward(x), x.sum(1, true).sin()).item<float>()
      << ", sum of the weights " << std::hexfloat
      << nn::utils::parameters_to_vector(model->parameters()).sum(torch::kDouble).item<double>()
      << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  const std::vector<cli::Option> table{
      {.names = "--checkpoint",
       .target = cli::text(options.checkpoint, "FILE"),
       .help = "The file to resume from and save to",
       .required = true},
      {"--steps", cli::positive(options.steps), "Steps in all, with those of earlier runs"},
      {"--every", cli::positive(options.every), "Steps between checkpoints"}};
  const cli::Program program{"halay-resume",
                             "Trains a small net, saves checkpoints, and resumes from the last.",
                             {{"Options", table}}};
  return run_program(argc, argv, program, [&] { train(options); });
}
