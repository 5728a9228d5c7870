// Counts the bytes that a commit allocates, and times it beside one copy of the state's bytes:
//
//   elastic_commits LAYERS WIDTH

#include <halay/torch.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

namespace {

// Each tensor's memory comes with an object from `new`, so those count too.
thread_local std::size_t allocated = 0;

// The least of several runs.
double microseconds_of(const std::function<void()>& action) {
  double least = INFINITY;
  for (int run = 0; run < 20; ++run) {
    const auto start = std::chrono::steady_clock::now();
    action();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    least = std::min(least, time.count());
  }
  return least;
}

void measure(int layers, int width) {
  torch::nn::Sequential model;
  for (int i = 0; i < layers; ++i) model->push_back(torch::nn::Linear(width, width));
  halay::Distributed<torch::optim::Adam> optimizer(model);
  torch::optim::StepLR scheduler(optimizer, 1);
  halay::elastic::Sampler sampler(10);
  std::string text(100, 'a');
  halay::elastic::State state;
  state.add("model", model).add("optimizer", optimizer).add("scheduler", scheduler);
  state.add("sampler", sampler).add("text", text);
  state.add("generator", at::detail::getDefaultCPUGenerator());

  const auto bytes_of_commit = [&] {
    model->forward(torch::randn({1, width})).sum().backward();
    optimizer.step();
    const std::size_t before = allocated;
    state.commit();
    return allocated - before;
  };
  halay::elastic::run(state, [&] {
    const std::size_t first = bytes_of_commit();
    std::vector<std::size_t> later(10);
    std::ranges::generate(later, bytes_of_commit);

    const torch::Tensor from = torch::ones({3L * layers * width * (width + 1)}), to = from.clone();
    const double commit = microseconds_of([&] { state.commit(); });
    const double copy = microseconds_of([&] {
      halay::barrier();  // All ranks copy at once, as in a commit.
      to.copy_(from);
    });
    std::cout << c10::str("bytes from new in the first commit: ", first,
                          ", in later ones at least ", std::ranges::min(later), " and at most ",
                          std::ranges::max(later), "\n", from.nbytes(), " bytes: commit ", commit,
                          " us, copy ", copy, " us, ratio ", commit / copy, '\n');
  });
}

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  allocated += bytes;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}

[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

int main(int argc, char** argv) try {
  TORCH_CHECK(argc == 3, "usage: elastic_commits LAYERS WIDTH");
  halay::init();
  measure(std::stoi(argv[1]), std::stoi(argv[2]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
