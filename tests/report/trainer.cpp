// A healthy training run, or one with the faults that the arguments name. Sleep stands for most of
// the computation, so that the machine's load hardly changes the shares.

#include <halay/torch.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

namespace {

using namespace std::chrono_literals;
using std::this_thread::sleep_for;

std::set<std::string> faults;

bool has(const char* fault) {
  return faults.contains(fault);
}

// For the faults of the scheduler, which sleep would not feel.
void compute_for(std::chrono::nanoseconds time) {
  const auto used = [] {
    timespec now{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
  };
  for (const auto end = used() + time; used() < end;) {
  }
}

// Another process on this rank's cores, which ends with it.
void start_hog() {
  if (fork() != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  compute_for(20s);
  _exit(0);
}

void run_passes(torch::nn::Linear& model) {
  const int passes = has("uneven-passes") ? 4 : 1;
  std::vector<halay::Handle> losses;
  for (int pass = 0; pass < passes; ++pass) {
    {
      const halay::Span span("load <data>");
      if (has("untidy")) torch::conv1d(torch::ones({1, 1, 4}), torch::ones({1, 1, 2}));
      if (has("slow-data")) sleep_for(40ms);
    }
    const auto output = model(torch::randn({1, model->options.in_features()}));
    const auto loss = output.square().mean();
    if (has("straggler") && halay::rank() == 1) sleep_for(30ms);
    if (has("uneven-passes")) {
      if (pass % halay::size() == halay::rank()) sleep_for(15ms);
      losses.push_back(
          halay::allreduce_async(loss.detach(), {.name = "<i>loss</i>." + std::to_string(pass)}));
      if (has("blocking-loss")) halay::synchronize(losses.back());
    } else if (has("computes")) {
      compute_for(25ms);
    } else if (!has("large-model")) {
      sleep_for(15ms);
      output.register_hook([](const torch::Tensor&) { sleep_for(25ms); });
    }
    loss.backward();
  }
  for (const halay::Handle& loss : losses) halay::synchronize(loss);
}

// It builds graphs that no backward needs, and reduces what could be taken for gradients.
void log_untidily(torch::nn::Linear& model) {
  halay::mark_step();
  for (int i = 0; i < 20; ++i) (model->weight.norm() * 2).item();
  halay::allreduce(torch::ones({10, 10}), {.name = "grad_norms"});
}

void train() {
  halay::init();
  if (has("hogs") || (has("one-hog") && halay::rank() == 1)) start_hog();
  std::jthread own_thread;
  if (has("own-thread")) {
    own_thread = std::jthread([](const std::stop_token& stop) {
      while (!stop.stop_requested()) compute_for(1ms);
    });
  }
  if (has("many-threads"))
    torch::set_num_threads(static_cast<int>(std::thread::hardware_concurrency()));
  const int width = has("large-model") ? 1000 : 30;
  torch::nn::Linear model(width, width);
  halay::broadcast_parameters(*model);
  torch::optim::SGD sgd(model->parameters(), 1e-3);
  std::optional<halay::DistributedOptimizer> optimizer;
  if (!has("plain-optimizer")) optimizer.emplace(sgd, model->named_parameters());
  torch::nn::Linear other(3, 3);
  std::optional<halay::Distributed<torch::optim::Adam>> second;
  if (has("two-optimizers")) {
    halay::broadcast_parameters(*other);
    second.emplace(other, 1e-3);
  }

  for (int epoch = 0; epoch < 2; ++epoch) {
    const halay::Span span(has("epochs") ? "epoch" : "round");
    for (int step = 0; step < (has("whole-data") ? 12 : 12 / halay::size()); ++step) {
      if (optimizer) {
        optimizer->zero_grad();
      } else {
        sgd.zero_grad();
      }
      if (has("closure")) {
        optimizer->step([&] {
          run_passes(model);
          return torch::zeros({});
        });
        continue;
      }
      run_passes(model);
      if (second) {
        second->zero_grad();
        other(torch::ones({1, 3})).sum().backward();
      }
      if (has("by-hand")) {
        for (const auto& parameter : model->parameters()) halay::allreduce_(parameter.grad());
      }
      if (optimizer && !has("inner-step")) {
        optimizer->step();
      } else {
        sgd.step();
      }
      if (second) second->step();
      bool stop = has("stops-early") && halay::rank() == 0 && step == 3;
      if (has("shares-stop")) stop = halay::allreduce(int{stop}, {.op = halay::Max}) > 0;
      if (stop) return;
      if (has("untidy")) log_untidily(model);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the test shows it.
  faults = {argv + 1, argv + argc};
  train();
}
