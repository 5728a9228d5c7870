// A small byte-level transformer that learns to continue text.

#include <halay/torch.h>

#include "examples/data.h"
#include "examples/program.h"
#include "examples/progress.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t kBytes = 256, kContext = 48, kWidth = 96, kHeads = 4, kLayers = 2;

struct BlockImpl : nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    const auto heads =
        qkv(norm1(x)).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const auto attended = torch::scaled_dot_product_attention(heads[0], heads[1], heads[2], {},
                                                              /*dropout_p=*/0, /*is_causal=*/true);
    x = x + mix(attended.transpose(1, 2).flatten(2));
    return x + down(torch::relu(up(norm2(x))));
  }

  nn::LayerNorm norm1 = register_module("norm1", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear qkv = register_module("qkv", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear mix = register_module("mix", nn::Linear(kWidth, kWidth));
  nn::LayerNorm norm2 = register_module("norm2", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear up = register_module("up", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear down = register_module("down", nn::Linear(4 * kWidth, kWidth));
};
TORCH_MODULE(Block);

struct TransformerImpl : nn::Module {
  TransformerImpl() {
    for (int i = 0; i < kLayers; ++i) blocks->push_back(Block());
    nn::init::normal_(embed->weight, 0, 0.1);
  }

  // From [batch, time] bytes to [batch, time, 256] scores for the byte that follows each.
  torch::Tensor forward(const torch::Tensor& bytes) {
    return head(norm(blocks->forward(embed(bytes) + position.narrow(0, 0, bytes.size(1)))));
  }

  torch::Tensor position = register_parameter("position", torch::randn({kContext, kWidth}) * 0.1);
  nn::Embedding embed = register_module("embed", nn::Embedding(kBytes, kWidth));
  nn::Sequential blocks = register_module("blocks", nn::Sequential());
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({kWidth})));
  nn::Linear head = register_module("head", nn::Linear(kWidth, kBytes));
};
TORCH_MODULE(Transformer);

struct Options {
  std::vector<std::string> paths;
  std::int64_t steps = 250;
  std::int64_t batch = 32;
  double learning_rate = 5e-3;
};

std::vector<std::string> own_files() {
  std::vector<std::string> paths;
  for (const char* name : {"README.md", "docs", "runtime", "torch_ops"}) {
    const auto path = std::filesystem::path(HALAY_SOURCE_DIR) / name;
    if (std::filesystem::exists(path)) paths.push_back(path);
  }
  if (paths.empty()) throw std::runtime_error("name the text files or folders to learn from");
  return paths;
}

// Continues `context`. Bytes that could upset a terminal come out as "?".
std::string sample(Transformer& model, torch::Tensor context, int length) {
  const torch::NoGradGuard no_grad;
  std::string text;
  for (int i = 0; i < length; ++i) {
    const auto scores = model(context.unsqueeze(0))[0][-1];
    const auto next = torch::softmax(scores / 0.7, 0).multinomial(1);
    context = torch::cat({context.slice(0, 1), next});
    const int byte = next.item<int>();
    text += byte == '\n' || std::isprint(byte) != 0 ? static_cast<char>(byte) : '?';
  }
  return text;
}

void train(const Options& options) {
  std::string text = read_text(options.paths.empty() ? own_files() : options.paths);
  if (std::ssize(text) <= kContext) {
    throw std::runtime_error(
        c10::str("the text has ", text.size(), " bytes, and must have more than ", kContext));
  }
  // Row i is the text from byte i on: an input, and one byte more for its targets.
  const auto windows =
      torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).unfold(0, kContext + 1, 1);

  torch::manual_seed(halay::rank());  // Each rank draws its own batches.
  const torch::Device device = halay::device();
  Transformer model;
  model->to(device);
  halay::broadcast_parameters(model, /*root=*/0);
  halay::Distributed<torch::optim::AdamW> optimizer(model, options.learning_rate);

  root_output() << "Learning from " << text.size() << " bytes of text. Ranks: " << halay::size()
                << ", device: " << device
                << ", back end: " << (device.is_cuda() ? "nccl" : halay::runtime().cpu_backend())
                << ".\n";
  Progress progress(options.steps, "bytes");
  double first_loss = 0, recent_loss = 0;
  for (std::int64_t step = 1; step <= options.steps; ++step) {
    const double done = static_cast<double>(step - 1) / static_cast<double>(options.steps);
    optimizer.param_groups()[0].options().set_lr(options.learning_rate *
                                                 std::min(1.0, 2 * (1 - done)));
    const auto rows = torch::randint(windows.size(0), {options.batch}, torch::kLong);
    const auto batch = windows.index({rows}).to(device, torch::kLong);

    optimizer.zero_grad();
    const auto scores = model(batch.slice(1, 0, -1));
    const auto loss =
        nn::functional::cross_entropy(scores.flatten(0, 1), batch.slice(1, 1).flatten());
    const halay::Handle mean_loss = halay::allreduce_async(loss.detach(), {.name = "loss"});
    loss.backward();
    optimizer.step();

    const auto value = halay::synchronize(mean_loss).item<double>();
    if (step == 1) first_loss = recent_loss = value;
    recent_loss += 0.1 * (value - recent_loss);
    if (halay::rank() == 0)
      progress.show(step, recent_loss, options.batch * kContext * halay::size());
  }

  if (halay::rank() != 0) return;
  std::cout << std::fixed << std::setprecision(2) << "The loss went from " << first_loss << " to "
            << recent_loss << ". The model writes:\n\n"
            << sample(model, windows[0].slice(0, 0, -1).to(device, torch::kLong), 240) << "\n\n";
  if (const std::string& timeline = halay::runtime().settings().timeline; !timeline.empty()) {
    std::cout << "To see where the time went, give " << timeline
              << " to halay-report, or open it in https://ui.perfetto.dev.\n";
  }
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  const std::vector<cli::Option> table{
      {"--steps", cli::positive(options.steps), "Training steps"},
      {"--batch", cli::positive(options.batch), "Sequences for each rank and step"},
      {"--lr", cli::positive(options.learning_rate), "Learning rate"}};
  const cli::Program program{"halay-demo",
                             "Trains a small byte-level transformer on text files, or folders of "
                             "them; by default on Halay's own sources.",
                             {{"Options", table}},
                             {"[PATH...]", &options.paths}};
  return run_program(argc, argv, program, [&] { train(options); });
}
