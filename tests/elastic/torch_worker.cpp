// Trains model.h as worker.cpp does, but with LibTorch's SGD, and with elastic::run, State and
// Sampler. All values are whole numbers that a double holds exactly.

#include <halay/torch.h>

#include <thread>

#include "runtime/core/launch_environment.h"
#include "support/command_line.h"
#include "tests/elastic/model.h"
#include "tests/elastic/worker_log.h"

namespace halay::test {
namespace {

struct Options {
  std::string folder, until;
  int samples = 50, weights = 64, commit_every = 1, step_ms = 0;
};

Options parse_options(const cli::Words& arguments) {
  Options o;
  const cli::Program program{
      "elastic_torch_worker",
      "Trains an exact model in an elastic job.",
      {{"Options, as those of elastic_worker",
        {{"--folder", cli::text(o.folder, "PATH"), "For the log and the faults"},
         {"--until", cli::text(o.until, "FILE"), "Begin further epochs until FILE exists"},
         {"--samples", cli::positive(o.samples), "In an epoch"},
         {"--weights", cli::positive(o.weights), "Of 8 bytes each"},
         {"--commit-every", cli::positive(o.commit_every), "Steps between commits"},
         {"--step-ms", cli::number(o.step_ms, 0, 1'000'000), "Sleep in each step"}}}}};
  const cli::Result result = cli::parse(program, arguments);
  if (!result.answer.empty()) throw cli::UsageError(result.answer);
  return o;
}

// Brings faults into the state's own steps.
class FaultHandler final : public elastic::Handler {
 public:
  explicit FaultHandler(const WorkerLog& log) : log_(log) {}

  void save() override { log_.take_fault("save"); }
  void sync() override { log_.take_fault("sync"); }

  void restore() override {
    log_.say("failure", elastic::current_round());
    log_.take_fault("recovery");
  }

 private:
  const WorkerLog& log_;
};

at::Tensor as_tensor(Weights values) {
  return at::from_blob(values.data(), std::ssize(values), at::kLong).to(at::kDouble);
}

struct Model : torch::nn::Module {
  // Only a worker of the first round has weights that are right.
  explicit Model(int count) {
    std::vector<std::uint64_t> values(count);
    fill_weights(values, elastic::current_round() == 0 ? getpid() : 0);
    for (const at::Tensor& part : as_tensor(values).tensor_split(3))
      register_parameter(concat("part", parameters().size()), part.clone());
  }

  std::vector<std::uint64_t> values() const {
    const at::Tensor all = at::cat(parameters()).detach().to(at::kLong);
    return {all.data_ptr<std::int64_t>(), all.data_ptr<std::int64_t>() + all.numel()};
  }

  std::uint64_t hash() const {
    std::vector<std::uint64_t> all = values();
    return fingerprint(all);
  }

  at::Tensor loss(std::int64_t epoch, const std::vector<int>& samples) const {
    std::vector<std::uint64_t> gradient = values();
    apply_samples(gradient, epoch, samples, /*keeps_weights=*/false);
    return -at::dot(at::cat(parameters()), as_tensor(gradient));
  }
};

void train(const Options& options) {
  constexpr std::size_t kBatch = 2;
  const WorkerLog log(options.folder);
  Model model(options.weights);
  torch::optim::SGD sgd(model.parameters(), /*lr=*/1);
  DistributedOptimizer optimizer(sgd, model.named_parameters(), {.op = Sum});
  elastic::Sampler sampler(options.samples);
  std::int64_t steps = 0, parent = 0;
  elastic::State state;
  state.add("model", model).add("optimizer", optimizer).add("sampler", sampler);
  state.add("steps", steps).add("parent", parent);
  state.add("faults", std::make_shared<FaultHandler>(log));
  log.say("start", log.worker(), getpid(), local_rank(), elastic::current_round(), options.weights,
          options.samples, machine_name());

  const auto step = [&](const std::vector<int>& samples) {
    std::string list = concat(sampler.epoch());
    for (const int sample : samples) list += concat(' ', sample);
    log.say("step", elastic::current_round(), steps + 1, parent, rank(), list);
    optimizer.zero_grad();
    model.loss(static_cast<std::int64_t>(sampler.epoch()), samples).backward();
    std::this_thread::sleep_for(std::chrono::milliseconds(options.step_ms));
    log.take_fault("step");
    optimizer.step();
    sampler.record_batch(kBatch);
    parent = elastic::current_round();
    if (++steps % options.commit_every != 0) return;
    log.take_fault("vote");
    state.commit();
    log.say("commit", parent, steps);
  };
  const auto is_last_epoch = [&] {
    const bool ends = options.until.empty() || access(options.until.c_str(), F_OK) == 0;
    return allreduce(at::full({}, ends), {.op = Max}).item<bool>();
  };

  elastic::run(state, [&] {
    log.say("resume", elastic::current_round(), rank(), size(), local_rank(), steps, model.hash());
    while (true) {
      sampler.reset();
      while (const auto batch = sampler.next(kBatch)) step({batch->begin(), batch->end()});
      if (is_last_epoch()) return;
      sampler.next_epoch();
    }
  });
  log.say("done", elastic::current_round(), rank(), size(), steps, parent, model.hash());
}

}  // namespace
}  // namespace halay::test

int main(int argc, char** argv) try {
  const auto options = halay::test::parse_options({argv + 1, argv + argc});
  halay::init();
  halay::test::train(options);
} catch (const std::exception& error) {
  std::cerr << halay::concat(error.what(), '\n');
  return 1;
}
