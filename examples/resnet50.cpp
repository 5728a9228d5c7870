// ResNet-50 on synthetic images: first on one rank alone, then on all, to show how it scales.

#include <halay/torch.h>

#include <iomanip>

#include "examples/program.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kClasses = 1000;
constexpr int kWarmUpSteps = 2;

struct Options {
  std::int64_t batch = 8;
  std::int64_t pixels = 224;
  std::int64_t steps = 10;
};

struct ConvNormImpl : nn::Module {
  ConvNormImpl(std::int64_t in, std::int64_t out, std::int64_t kernel, std::int64_t stride = 1)
      : conv(register_module("conv", nn::Conv2d(nn::Conv2dOptions(in, out, kernel)
                                                    .stride(stride)
                                                    .padding(kernel / 2)
                                                    .bias(false)))),
        norm(register_module("norm", nn::BatchNorm2d(out))) {}

  torch::Tensor forward(const torch::Tensor& x) { return norm(conv(x)); }

  nn::Conv2d conv;
  nn::BatchNorm2d norm;
};
TORCH_MODULE(ConvNorm);

struct BottleneckImpl : nn::Module {
  BottleneckImpl(std::int64_t in, std::int64_t width, std::int64_t stride)
      : narrow(register_module("narrow", ConvNorm(in, width, 1))),
        spatial(register_module("spatial", ConvNorm(width, width, 3, stride))),
        widen(register_module("widen", ConvNorm(width, 4 * width, 1))) {
    if (in != 4 * width) shortcut = register_module("shortcut", ConvNorm(in, 4 * width, 1, stride));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    return (widen(spatial(narrow(x).relu_()).relu_()) + (shortcut ? shortcut(x) : x)).relu_();
  }

  ConvNorm narrow, spatial, widen, shortcut = nullptr;
};
TORCH_MODULE(Bottleneck);

nn::Sequential make_resnet50() {
  nn::Sequential net({{"stem", ConvNorm(3, 64, 7, 2)},
                      {"relu", nn::ReLU()},
                      {"pool", nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1))}});
  std::int64_t channels = 64;
  for (const auto& [width, blocks] : {std::pair(64, 3), {128, 4}, {256, 6}, {512, 3}}) {
    for (int block = 0; block < blocks; ++block) {
      net->push_back(c10::str("block", width, '_', block),
                     Bottleneck(channels, width, block == 0 && width > 64 ? 2 : 1));
      channels = 4 * width;
    }
  }
  net->push_back("mean", nn::AdaptiveAvgPool2d(1));
  net->push_back("flatten", nn::Flatten());
  net->push_back("fc", nn::Linear(channels, kClasses));
  return net;
}

// Steps in a second. `step` returns its loss, and reading that waits for a GPU.
double steps_per_second(std::int64_t steps, const std::function<torch::Tensor()>& step) {
  const auto run = [&](std::int64_t count) {
    for (std::int64_t i = 1; i < count; ++i) step();
    if (!step().isfinite().item<bool>()) throw std::runtime_error("the loss is not finite");
  };
  run(kWarmUpSteps);
  const auto start = std::chrono::steady_clock::now();
  run(steps);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(steps) / elapsed.count();
}

void train(const Options& options) {
  if (options.batch == 1 && options.pixels <= 32) {
    throw std::runtime_error("batch normalization needs --batch above 1 or --pixels above 32");
  }
  const torch::Device device = halay::device();
  nn::Sequential model = make_resnet50();
  model->to(device);
  torch::optim::SGD sgd(model->parameters(), 1e-3);
  std::int64_t weights = 0;
  for (const torch::Tensor& parameter : model->parameters()) weights += parameter.numel();
  root_output() << "ResNet-50 with " << weights << " weights in " << model->parameters().size()
                << " tensors. Device: " << device
                << ", images in a step on each rank: " << options.batch << '\n'
                << std::flush;

  torch::manual_seed(halay::rank());
  const auto images = torch::randn({options.batch, 3, options.pixels, options.pixels}, device);
  const auto labels = torch::randint(kClasses, {options.batch}, torch::kLong).to(device);
  const auto step_with = [&](auto& optimizer) {
    optimizer.zero_grad();
    auto loss = nn::functional::cross_entropy(model->forward(images), labels);
    loss.backward();
    optimizer.step();
    return loss;
  };

  // The other ranks wait for each step, so that a slow device does not look like a stall.
  const double alone = steps_per_second(options.steps, [&] {
    auto loss = halay::rank() == 0 ? step_with(sgd) : torch::zeros({});
    halay::barrier({.name = "alone"});
    return loss;
  });
  const auto batch = static_cast<double>(options.batch);
  root_output() << std::fixed << std::setprecision(2) << "rank 0 alone: " << alone * batch
                << " images/s" << '\n'
                << std::flush;

  halay::broadcast_parameters(model, /*root=*/0);
  halay::DistributedOptimizer optimizer(sgd, model->named_parameters());
  const double together = steps_per_second(options.steps, [&] { return step_with(optimizer); });
  root_output() << "all " << halay::size() << " ranks: " << together * batch * halay::size()
                << " images/s\nscaling efficiency: " << std::setprecision(1)
                << 100 * together / alone << "%\n";
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  const std::vector<cli::Option> table{
      {"--batch", cli::positive(options.batch), "Images in a step, on each rank"},
      {"--pixels", cli::positive(options.pixels), "An image's height and width"},
      {"--steps", cli::positive(options.steps), "Timed steps, alone and again together"}};
  const cli::Program program{"halay-resnet50",
                             "Trains ResNet-50 on synthetic images, and prints how it scales.",
                             {{"Options", table}}};
  return run_program(argc, argv, program, [&] { train(options); });
}
