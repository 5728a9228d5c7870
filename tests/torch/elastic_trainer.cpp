// A worker that trains through faults, and then repeats the committed batches by itself to check
// its weights. Each argument is an event, which happens once in the job:
//
//   kill:RANK:STEP:POINT   that rank dies at a POINT of that step: see Events::reach()'s callers
//   term:RANK:STEP:POINT   it gets SIGTERM there
//   throw:RANK:STEP:POINT  it throws an error of its own there
//   await:SIZE:STEP        that step starts only when the job has that size
//   remake                 the training function makes the distributed optimizer each time
//   phases                 run() is called with another function first, and with no positions
//   epochs:SOURCE          each epoch is a call. A newcomer's count of them starts at the "top", at
//                          a "checkpoint", or at one that is "ahead", or it is the "state"'s. With
//                          "short", it makes only the first call.

#include <fcntl.h>
#include <halay/torch.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <iostream>
#include <numeric>
#include <thread>

namespace {

namespace nn = torch::nn;
using torch::Tensor;

constexpr std::int64_t kSamples = 31, kBatch = 2, kEpochs = 3;

class Events final : public halay::elastic::Handler {
 public:
  Events(std::vector<std::string> events, const int& step)
      : events_(std::move(events)), step_(step) {}

  bool has(const std::string& event) const { return std::ranges::count(events_, event) > 0; }

  void reach(std::string_view point) const {
    const std::string here = c10::str(':', halay::rank(), ':', step_, ':', point);
    if (is_due("kill" + here)) kill(getpid(), SIGKILL);
    if (is_due("term" + here)) kill(getpid(), SIGTERM);
    if (is_due("throw" + here)) throw std::runtime_error("the worker's own error");
  }

  bool awaits_another_size() const {
    for (int size = 1; size <= 4; ++size) {
      if (size != halay::size() && has(c10::str("await:", size, ':', step_))) return true;
    }
    return false;
  }

  void save() override { reach("save"); }
  void restore() override {}
  void sync() override {
    reach("sync");
    halay::barrier();
  }

 private:
  // A file in the job's folder keeps the next holder of the rank from repeating it.
  bool is_due(const std::string& event) const {
    const int file = has(event) ? open(event.c_str(), O_CREAT | O_EXCL | O_WRONLY, 0600) : -1;
    return file >= 0 && close(file) == 0;
  }

  const std::vector<std::string> events_;
  const int& step_;
};

struct Learner {
  explicit Learner(int seed) {
    torch::manual_seed(seed);
    first = nn::Linear(4, 8);
    last = nn::Linear(8, 1);
    model = nn::Sequential(first, last);
    model->to(device, at::kDouble);
    adam.emplace(model->parameters(), 0.05);
    scheduler.emplace(*adam, 3, 0.8);
  }

  // `midway` runs in backward, between the two layers.
  void backward(const Tensor& samples, double scale, const std::function<void()>& midway) {
    const Tensor x = samples.to(at::kDouble).unsqueeze(1).mul(torch::arange(1, 5)).sin().to(device);
    const Tensor hidden = first(x).tanh();
    hidden.register_hook([&](const Tensor& /*gradient*/) { midway(); });
    (torch::mse_loss(last(hidden), x.sum(1, true)) * scale).backward();
  }

  torch::Device device = halay::device();
  nn::Linear first = nullptr, last = nullptr;
  nn::Sequential model;
  std::optional<torch::optim::AdamW> adam;
  std::optional<torch::optim::StepLR> scheduler;
};

// What has been committed: each step's joint batch, and the size of the job that took it.
struct History {
  std::vector<Tensor> batches;
  std::vector<int> sizes;
};

double noise_from(const at::Generator& generator) {
  return 0.5 + torch::rand({}, generator).item<double>();
}

void check_samples(const History& history) {
  std::vector<int> uses(kSamples);
  int epochs = 0;
  for (std::size_t step = 0; step < history.batches.size(); ++step) {
    const Tensor& batch = history.batches[step];
    for (std::int64_t i = 0; i < batch.numel(); ++i) ++uses.at(batch[i].item<int>());
    if (std::ranges::count(uses, 0) > 0) {
      TORCH_CHECK(std::ranges::max(uses) == 1, "step ", step, " repeats a sample");
      continue;
    }
    TORCH_CHECK(std::reduce(uses.begin(), uses.end()) < kSamples + history.sizes[step], "step ",
                step, " has too much padding");
    uses.assign(kSamples, 0);
    ++epochs;
  }
  TORCH_CHECK(epochs == kEpochs && std::ranges::max(uses) == 0, "it took ", epochs,
              " whole epochs");
}

void check_weights(const History& history, const Learner& learner, int seed) {
  Learner twin(seed);
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
  for (const Tensor& batch : history.batches) {
    twin.adam->zero_grad();
    twin.backward(batch, noise_from(generator), [] {});
    twin.adam->step();
    twin.scheduler->step();
  }
  const Tensor gaps = nn::utils::parameters_to_vector(twin.model->parameters()) -
                      nn::utils::parameters_to_vector(learner.model->parameters());
  const auto gap = gaps.abs().max().item<double>();
  TORCH_CHECK(gap < 1e-9, "the weights are ", gap, " from those of one process");
}

struct Numbers : torch::data::Dataset<Numbers, std::int64_t> {
  std::int64_t get(std::size_t index) override { return static_cast<std::int64_t>(index); }
  std::optional<std::size_t> size() const override { return kSamples; }
};

// `train` goes on up to the epoch that it is given. False if this worker has only skipped calls.
bool run_epochs(const Events& events, halay::elastic::State& state,
                const halay::elastic::Sampler& sampler,
                const std::function<void(std::uint64_t)>& train) {
  using halay::elastic::run;
  const auto counts_from = [&](const std::string& source) {
    return events.has("epochs:" + source);
  };
  if (events.has("phases")) run(state, [] {});
  if (counts_from("state")) {
    while (sampler.epoch() < kEpochs)
      run(state, static_cast<std::int64_t>(sampler.epoch()), [&] { train(sampler.epoch() + 1); });
    return true;
  }
  if (std::ranges::none_of(std::array{"top", "checkpoint", "ahead", "short"}, counts_from)) {
    run(state, [&] { train(kEpochs); });
    return true;
  }
  std::int64_t epoch = 0;
  if (counts_from("checkpoint") || counts_from("ahead")) std::ifstream("checkpoint") >> epoch;
  if (epoch > 0 && counts_from("ahead")) ++epoch;
  state.commit();  // A newcomer makes those outside run() alone.
  for (; epoch < kEpochs; ++epoch) {
    const bool has_run = run(state, epoch, [&] { train(epoch + 1); });
    if (!has_run) std::cout << c10::str("skipped ", epoch, '\n');
    if (!has_run && counts_from("short")) return false;
    state.commit();
    if (halay::rank() == 0) std::ofstream("checkpoint") << epoch + 1;
  }
  return true;
}

void work(const std::vector<std::string>& arguments) {
  int step = 0, seed = getpid(), resets = 0;
  const auto events = std::make_shared<Events>(arguments, step);
  Learner learner(seed);
  const auto distribute = [&] {
    return halay::DistributedOptimizer(*learner.adam, {.overlap_bytes = SIZE_MAX});
  };
  std::optional<halay::DistributedOptimizer> lasting;
  if (!events->has("remake")) lasting = distribute();
  halay::elastic::Sampler sampler(kSamples);
  const at::Generator generator = at::make_generator<at::CPUGeneratorImpl>(1);
  History history;

  halay::elastic::State state;
  state.add("model", learner.model).add("adam", *learner.adam).add("scheduler", *learner.scheduler);
  state.add("sampler", sampler).add("generator", generator).add("step", step).add("seed", seed);
  state.add("batches", history.batches).add("sizes", history.sizes).add("events", events);
  state.add_reset_callback([&] { ++resets; });

  const auto train = [&](std::uint64_t end) {
    std::optional<halay::DistributedOptimizer> brief;
    halay::DistributedOptimizer& optimizer = lasting ? *lasting : brief.emplace(distribute());
    const auto loader = torch::data::make_data_loader(
        Numbers(), sampler, torch::data::DataLoaderOptions(kBatch).workers(2));
    for (; sampler.epoch() < end; sampler.next_epoch()) {
      for (const std::vector<std::int64_t>& indices : *loader) {
        while (events->awaits_another_size()) {
          state.check_host_updates();
          std::this_thread::sleep_for(std::chrono::milliseconds(10));
        }
        const Tensor batch = torch::tensor(indices);
        const double scale = noise_from(generator) / static_cast<double>(indices.size());
        for (const Tensor& sample : batch.split(1)) {
          learner.backward(sample, scale, [&] { events->reach("backward"); });
          state.commit();  // It must be put off, since the generator has moved on.
          events->reach("accumulation");
          halay::barrier();  // So that the others fail here too.
        }
        events->reach("step");
        optimizer.step();
        learner.scheduler->step();
        events->reach("after_step");
        history.batches.push_back(halay::allgather(batch));
        history.sizes.push_back(halay::size());
        optimizer.zero_grad();  // This late, a gradient from before a failure would count.
        sampler.record_batch(indices.size());
        ++step;
        state.commit();
      }
    }
    events->reach("end");
  };

  if (!run_epochs(*events, state, sampler, train)) return;

  check_samples(history);
  check_weights(history, learner, seed);
  const auto repeats = std::ranges::unique(history.sizes);
  history.sizes.erase(repeats.begin(), repeats.end());
  std::cout << c10::str("right on ", learner.device.type(), " with sizes ", history.sizes,
                        ", after ", resets, " resets\n");
}

}  // namespace

int main(int argc, char** argv) try {
  halay::init();
  work({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
