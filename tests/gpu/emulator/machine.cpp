#include "tests/gpu/emulator/machine.h"

#include <atomic>
#include <iostream>
#include <map>
#include <mutex>

namespace halay::emulator {
namespace {

struct Calls {
  std::mutex mutex;
  std::map<std::string, int> made, failing;
};

Calls& calls() {
  static auto* const instance = new Calls;
  return *instance;
}

thread_local int device = 0;

}  // namespace

void report_violation(const std::string& text) {
  std::cerr << concat("emulated GPU: rank ", number_in("OMPI_COMM_WORLD_RANK", 0), ": ", text,
                      '\n');
  std::_Exit(kViolation);
}

int number_in(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text == nullptr ? otherwise : std::stoi(text);
}

std::mt19937 make_generator() {
  static std::atomic<int> made = 0;
  std::seed_seq seed{number_in("HALAY_EMULATED_SEED", 1), number_in("OMPI_COMM_WORLD_RANK", 0),
                     made++};
  return std::mt19937(seed);
}

const std::vector<int>& visible_gpus() {
  static const auto* const gpus = [] {
    auto* found = new std::vector<int>;
    const int count = number_in("HALAY_EMULATED_GPUS", 4);
    const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; list == nullptr && gpu < count; ++gpu) found->push_back(gpu);
    std::istringstream words(list != nullptr ? list : "");
    for (int gpu = 0; words >> gpu && gpu >= 0 && gpu < count; words.ignore())
      found->push_back(gpu);
    return found;
  }();
  return *gpus;
}

int current_device() {
  return device;
}

void set_device_lazily(int index) {
  device = index;
}

bool attempt(const char* function) {
  const std::scoped_lock lock(calls().mutex);
  return ++calls().made[function] != calls().failing[function];
}

bool attempt_on_device(const char* function) {
  static std::atomic<int> context = -1;
  int first = -1;
  require(context.compare_exchange_strong(first, device) || first == device, function,
          " makes a second context: on GPU ", device, ", after one on GPU ", first);
  return attempt(function);
}

int count_calls(const std::string& function) {
  const std::scoped_lock lock(calls().mutex);
  return calls().made[function];
}

void fail_call(const std::string& function, int successes) {
  const std::scoped_lock lock(calls().mutex);
  calls().failing[function] = calls().made[function] + successes + 1;
}

}  // namespace halay::emulator
