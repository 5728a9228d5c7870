// A rank of hold_up.py, which trains until it is ended:
//
//   halay-hold-up-rank LAYERS WIDTH FOLDER

#include <halay/torch.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <iostream>
#include <string>

namespace {

constexpr int kStepsBeforeKill = 4;

void note_step(const std::string& folder) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  std::ofstream(folder + "/steps", std::ios::app)
      << std::fixed << now.count() << ' ' << getpid() << ' ' << halay::rank() << ' '
      << halay::size() << '\n';
}

void train(int layers, int width, const std::string& folder) {
  torch::nn::Sequential model;
  for (int i = 0; i < layers; ++i) model->push_back(torch::nn::Linear(width, width));
  halay::Distributed<torch::optim::Adam> optimizer(model, 1e-6);
  int steps = 0;
  halay::elastic::State state;
  state.add("model", model).add("optimizer", optimizer).add("steps", steps);

  halay::elastic::run(state, [&] {
    note_step(folder);
    const bool is_victim = steps == 0 && halay::rank() == halay::size() - 1;
    while (true) {
      optimizer.zero_grad();
      model->forward(torch::randn({1, width})).square().mean().backward();
      optimizer.step();
      ++steps;
      halay::barrier();  // So that the others notice the kill at once.
      note_step(folder);
      if (is_victim && steps == kStepsBeforeKill) kill(getpid(), SIGKILL);
      state.commit();
    }
  });
}

}  // namespace

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 4, "usage: halay-hold-up-rank LAYERS WIDTH FOLDER");
  halay::init();
  train(std::stoi(argv[1]), std::stoi(argv[2]), argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
