#include "tests/support/gpu.h"

#include <condition_variable>
#include <mutex>

#include "benchmarks/one_card.h"

namespace halay::test {
namespace {

int own_gpu = -1;

void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, void* stream) {
  check(cudaMemcpyAsync(to, from, bytes, kind, static_cast<cudaStream_t>(stream)));
}

}  // namespace

bool find_gpu() {
  own_gpu = bench::take_seat().gpu;
  return own_gpu >= 0;
}

int gpu_index() {
  return own_gpu;
}

void select_gpu() {
  check(cudaSetDevice(own_gpu));
}

void* make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void* test_stream() {
  static void* const stream = make_stream();
  return stream;
}

std::shared_ptr<std::byte> allocate_on_gpu(std::size_t bytes, std::byte fill) {
  auto* const stream = static_cast<cudaStream_t>(test_stream());
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, stream));
  check(cudaMemsetAsync(memory, static_cast<int>(fill), bytes, stream));
  return {static_cast<std::byte*>(memory), [stream](std::byte* p) { cudaFreeAsync(p, stream); }};
}

void upload(std::byte* to, const void* from, std::size_t bytes, void* stream) {
  copy(to, from, bytes, cudaMemcpyHostToDevice, stream);
}

void download(void* to, const std::byte* from, std::size_t bytes, void* stream) {
  copy(to, from, bytes, cudaMemcpyDeviceToHost, stream);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

void copy_on_gpu(std::byte* to, const std::byte* from, std::size_t bytes, void* stream) {
  copy(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

struct Gate::State {
  std::mutex mutex;
  std::condition_variable changed;
  bool open = false;
  bool gave_way = false;
};

Gate::Gate(void* stream) : state_(std::make_shared<State>()) {
  const auto hold = [](void* argument) {
    const std::unique_ptr<std::shared_ptr<State>> own(
        static_cast<std::shared_ptr<State>*>(argument));
    State& state = **own;
    std::unique_lock lock(state.mutex);
    state.gave_way =
        !state.changed.wait_for(lock, std::chrono::seconds(20), [&] { return state.open; });
  };
  check(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream), hold, new std::shared_ptr(state_)));
}

bool Gate::open() {
  const std::scoped_lock lock(state_->mutex);
  state_->open = true;
  state_->changed.notify_all();
  return !state_->gave_way;
}

}  // namespace halay::test
