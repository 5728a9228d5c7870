// Two convolutions with pooling, on files in the format of MNIST, split among the ranks.

#include <halay/torch.h>

#include <climits>

#include "examples/data.h"
#include "examples/program.h"
#include "examples/progress.h"

namespace {

namespace nn = torch::nn;

struct Options {
  std::string data;
  std::int64_t epochs = 4;
  std::int64_t batch = 128;
  double learning_rate = 3e-3;
  int seed = 0;
  int power_sgd = 0;
};

struct Examples {
  torch::Tensor images;  // Bytes, [count, 1, height, width].
  torch::Tensor labels;

  std::int64_t count() const { return labels.size(0); }

  Examples take(const torch::Tensor& rows, torch::Device device) const {
    return {images.index_select(0, rows).to(device, torch::kFloat).div_(127.5).sub_(1),
            labels.index_select(0, rows).to(device)};
  }
};

Examples load(const std::string& folder, const std::string& part) {
  IdxArray images = read_idx(folder, part + "-images", 3);
  IdxArray labels = read_idx(folder, part + "-labels", 1);
  if (images.shape[0] != labels.shape[0] || labels.shape[0] == 0) {
    throw std::runtime_error(c10::str(folder, ": the ", part, " files have ", images.shape[0],
                                      " images and ", labels.shape[0], " labels"));
  }
  if (std::min(images.shape[1], images.shape[2]) < 4) {
    throw std::runtime_error(c10::str(folder, ": images must have at least 4 x 4 pixels"));
  }
  return {torch::from_blob(images.values.data(), images.shape, torch::kByte).unsqueeze(1).clone(),
          torch::from_blob(labels.values.data(), labels.shape, torch::kByte).to(torch::kLong)};
}

nn::Sequential make_model(std::int64_t height, std::int64_t width, std::int64_t classes) {
  return nn::Sequential({
      {"conv1", nn::Conv2d(nn::Conv2dOptions(1, 16, 5).padding(2))},
      {"pool1", nn::MaxPool2d(2)},
      {"relu1", nn::ReLU()},
      {"conv2", nn::Conv2d(nn::Conv2dOptions(16, 32, 3).padding(1))},
      {"pool2", nn::MaxPool2d(2)},
      {"relu2", nn::ReLU()},
      {"flatten", nn::Flatten()},
      {"fc1", nn::Linear(32 * (height / 4) * (width / 4), 128)},
      {"relu3", nn::ReLU()},
      {"fc2", nn::Linear(128, classes)},
  });
}

// This rank's part of `rows`. It is empty if there are fewer rows than ranks.
torch::Tensor own_part(const torch::Tensor& rows) {
  return rows.tensor_split(halay::size())[halay::rank()];
}

double accuracy(nn::Sequential& model, const Examples& test, torch::Device device) {
  const torch::NoGradGuard no_grad;
  auto correct = torch::zeros({}, torch::kLong);
  for (const auto& rows : own_part(torch::arange(test.count())).split(256)) {
    if (rows.numel() == 0) continue;
    const Examples batch = test.take(rows, device);
    correct += model->forward(batch.images).argmax(1).eq(batch.labels).sum().cpu();
  }
  halay::allreduce_(correct, {.name = "correct", .op = halay::Sum});
  return correct.item<double>() / static_cast<double>(test.count());
}

void train(const Options& options) {
  const Examples training = load(options.data, "train"), test = load(options.data, "t10k");
  if (training.images[0].sizes() != test.images[0].sizes()) {
    throw std::runtime_error(options.data + ": the training and test images differ in size");
  }
  torch::manual_seed(options.seed);
  const torch::Device device = halay::device();
  nn::Sequential model = make_model(training.images.size(2), training.images.size(3),
                                    training.labels.max().item<std::int64_t>() + 1);
  model->to(device);
  // The convolutions then give channels_last too, which the CPU pools many times faster.
  for (torch::Tensor& weight : model->parameters()) {
    if (weight.dim() == 4) weight.set_data(weight.clone(torch::MemoryFormat::ChannelsLast));
  }
  halay::broadcast_parameters(model, /*root=*/0);
  halay::Compression compression;
  if (options.power_sgd > 0) compression = halay::Compression::power_sgd(options.power_sgd);
  halay::Distributed<torch::optim::Adam> optimizer(model, options.learning_rate,
                                                   {.compression = compression});

  const std::int64_t steps = (training.count() + options.batch - 1) / options.batch;
  for (std::int64_t epoch = 0; epoch < options.epochs; ++epoch) {
    const halay::Span span("epoch");
    // All ranks walk through one shuffle, and each takes its part of every batch. So they run the
    // same number of steps, and see each image once between them.
    const auto order =
        halay::broadcast(torch::randperm(training.count()), /*root=*/0, {.name = "order"});
    Progress progress(steps, "images");
    std::int64_t step = 0;
    for (const auto& rows : order.split(options.batch)) {
      const double done =
          static_cast<double>(epoch * steps + step++) / static_cast<double>(options.epochs * steps);
      optimizer.param_groups()[0].options().set_lr(options.learning_rate *
                                                   std::min(1.0, 2 * (1 - done)));

      optimizer.zero_grad();
      auto loss = torch::zeros({}, device);
      if (const Examples batch = training.take(own_part(rows), device); batch.count() > 0) {
        // Weighted, so that the average over ranks is the batch's mean also for uneven parts.
        loss = nn::functional::cross_entropy(model->forward(batch.images), batch.labels) *
               (batch.count() * halay::size()) / rows.numel();
        loss.backward();
      }
      optimizer.step();
      const auto mean_loss = halay::allreduce(loss.detach(), {.name = "loss"}).item<double>();
      if (halay::rank() == 0) progress.show(step, mean_loss, rows.numel());
    }
    const double score = accuracy(model, test, device);
    root_output() << "epoch " << epoch + 1 << ": test accuracy " << std::fixed
                  << std::setprecision(4) << score << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  const std::vector<cli::Option> table{
      {.names = "--data",
       .target = cli::text(options.data, "DIR"),
       .help = "The folder of train-images-idx3-ubyte[.gz] and its three fellows",
       .required = true},
      {"--epochs", cli::positive(options.epochs), "Passes over the training set"},
      {"--batch", cli::positive(options.batch), "Images in a step, for all ranks together"},
      {"--lr", cli::positive(options.learning_rate), "Learning rate"},
      {"--seed", cli::number(options.seed, 0, INT_MAX),
       "For the weights and the order of the images"},
      {"--power-sgd", cli::positive(options.power_sgd), "Compress the gradients to this rank"}};
  const cli::Program program{
      "halay-mnist", "Trains a convolutional net on MNIST-format files.", {{"Options", table}}};
  return run_program(argc, argv, program, [&] { train(options); });
}
