// The programs that jobs_test.cpp starts, on emulated GPUs.

#include <cuda_runtime_api.h>
#include <halay/rounds.h>
#include <halay/runtime.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <thread>

#include "tests/gpu/emulator/emulator.h"
#include "tests/jobs/scenario.h"
#include "tests/support/gpu.h"

extern "C" void halay_print_build(const char* mpirun);

namespace {

using namespace std::chrono_literals;
using namespace halay;
using namespace halay::test;
using emulator::Network;

int gpu = 0;

std::string who() {
  return concat("rank ", rank());
}

void start(std::optional<int> index = {}) {
  init();
  int count = 0;
  cudaGetDeviceCount(&count);
  cudaSetDevice(gpu = index.value_or(local_rank() % count));
}

// Floats that are rank + 1, in an op in place.
struct Tensor {
  explicit Tensor(std::int64_t count = 1000)
      : count(count), memory(allocate_on_gpu(count * 4, {})) {
    upload(memory.get(), std::vector<float>(count, static_cast<float>(rank() + 1)).data(),
           count * 4);
  }

  Request request(const std::string& name, Signature signature = {.op = Sum}) const {
    signature.shape = {count};
    signature.device = DeviceKind::Cuda;
    return {.name = name,
            .signature = signature,
            .input = memory.get(),
            .output = memory.get(),
            .device_index = gpu,
            .stream = test_stream(),
            .owner = memory};
  }

  float last() const {
    float value = 0;
    download(&value, memory.get() + (count - 1) * 4, 4);
    return value;
  }

  std::int64_t count;
  std::shared_ptr<std::byte> memory;
};

// Ops that take each way through the back end.
void step(const std::vector<Tensor>& tensors) {
  std::vector<Work> works;
  works.reserve(tensors.size());
  for (const Tensor& tensor : tensors) {
    const std::size_t i = works.size();
    const Signature signature = i == 0   ? Signature{.op = Max}
                                : i == 1 ? Signature{.collective = Collective::Broadcast}
                                         : Signature{.op = Average};
    works.push_back(runtime().submit(tensor.request(concat('w', i), signature)));
  }
  for (Work& work : works) work.wait(test_stream());
}

void sum(const Arguments& arguments) {
  start(arguments.empty() ? std::nullopt : std::optional(std::stoi(arguments[0])));
  attempt(who(), [] {
    for (int i = 0; i < 2; ++i) {
      const Tensor tensor;
      runtime().run(tensor.request("w"));
      say(who(), " sum ", tensor.last(), " through ", runtime().gpu_backend());
    }
  });
}

// Each rank sees only its own GPU, as under Slurm.
void own_view(const Arguments& /*arguments*/) {
  setenv("CUDA_VISIBLE_DEVICES", std::getenv("OMPI_COMM_WORLD_RANK"), 1);
  sum({});
}

void other_nccl(const Arguments& arguments) {
  if (std::getenv("OMPI_COMM_WORLD_RANK") == std::string("1")) {
    setenv("HALAY_EMULATED_NCCL", arguments.at(0).c_str(), 1);
  }
  sum({});
}

void cpu_only(const Arguments& /*arguments*/) {
  init();
  barrier();
  const Request request{.signature = {.shape = {0}, .device = DeviceKind::Cuda}, .device_index = 7};
  say(who(), " set a device ", emulator::count_calls("cudaSetDevice"), " times");
  attempt(who(), [&] { runtime().run(request); });
}

void read_from_host(const Arguments& /*arguments*/) {
  start();
  say(*reinterpret_cast<const float*>(Tensor().memory.get()));
}

// FUNCTION SUCCESSES: that call fails on rank 0.
void fault(const Arguments& arguments) {
  start();
  const std::vector<Tensor> tensors(4);
  if (rank() == 0) emulator::fail_call(arguments.at(0), std::stoi(arguments.at(1)));
  attempt(who(), [&] {
    step(tensors);
    tensors.back().last();
    while (true) barrier();
  });
  tensors.back().last();
  say(who(), "'s stream goes on");
}

void refused_once(const Arguments& /*arguments*/) {
  start();
  const Tensor tensor;
  if (rank() == 0) {
    emulator::fail_call("cudaEventRecord");
    attempt(who(), [&] { runtime().run(tensor.request("")); });
  }
  runtime().run(tensor.request(""));
  say(who(), " sum ", tensor.last());
}

// HOW: what becomes of rank 1 after all have been handed a result.
void lose_peer(const Arguments& arguments) {
  start();
  const std::string& how = arguments.at(0);
  const Tensor tensor;
  runtime().run(tensor.request("warm"));
  tensor.last();
  if (rank() == 1) {
    emulator::set_network(how == "broken"    ? Network::Broken
                          : how == "garbled" ? Network::Garbled
                                             : Network::Silent);
  }
  std::optional<Gate> gate(test_stream());
  Work work = runtime().run(tensor.request("w"));
  attempt("the barrier", [] { barrier(); });  // The failure can overtake its end.
  gate.reset();
  if (how == "stopped" && rank() == 1) static_cast<void>(std::raise(SIGSTOP));
  tensor.last();  // As loss.item() does, it waits for the device and not in Halay.
  say(who(), "'s stream goes on");
  if (how == "unnoticed") return;
  attempt(who(), [] {
    while (true) barrier();
  });
  attempt(who() + " again", [&] { work.wait(test_stream()); });
  if (how == "stopped") std::_Exit(3);
}

void unreachable(const Arguments& /*arguments*/) {
  start();
  const Tensor tensor;
  runtime().run(tensor.request("warm"));
  tensor.last();
  if (rank() == 1) emulator::set_network(Network::Unreachable);
  attempt(who(), [&] {
    runtime().run(tensor.request("w"));
    while (true) barrier();
  });
  tensor.last();
  say(who(), "'s stream goes on, ", emulator::count_calls("ncclCommAbort"), " aborted");
}

// The application's own stream never gets to the op.
void stuck_device(const Arguments& /*arguments*/) {
  start();
  const Tensor tensor;
  runtime().run(tensor.request("warm"));
  tensor.last();
  const Gate gate(test_stream());
  std::weak_ptr<void> owner;
  attempt(who(), [&] {
    Request request = tensor.request("w");
    owner = request.owner = std::make_shared<Tensor>(tensor);
    runtime().run(std::exchange(request, {}));
    while (true) barrier();
  });
  say(who(), owner.expired() ? " lost" : " still has", " its tensor");
}

void steady(const Arguments& /*arguments*/) {
  start();
  const std::vector<Tensor> tensors(12);
  const auto count = [](std::initializer_list<const char*> functions) {
    int calls = 0;
    for (const char* function : functions) calls += emulator::count_calls(function);
    return calls;
  };
  const auto costly = [&] {
    return count({"cudaMalloc", "cudaMallocAsync", "cudaMallocHost", "cudaFree", "cudaFreeAsync",
                  "cudaFreeHost", "cudaEventCreateWithFlags", "cudaEventDestroy",
                  "cudaStreamCreateWithPriority", "cudaStreamSynchronize", "cudaFuncGetAttributes",
                  "a copy to pageable memory", "ncclCommInitRankConfig", "a thread of NCCL"});
  };
  const auto whole_step = [&] {
    step(tensors);
    while (cudaStreamQuery(static_cast<cudaStream_t>(test_stream())) != cudaSuccess) {
      std::this_thread::sleep_for(100us);
    }
  };
  whole_step();
  const int first = costly();
  for (int i = 0; i < 100; ++i) whole_step();
  say(who(), " costly calls at first ", first, ", later ", costly() - first);

  const int kernels = count({"cudaLaunchKernelEx"});
  runtime().run(Tensor(1'000'000).request("lone"));
  say(who(), " kernels for a lone sum ", count({"cudaLaunchKernelEx"}) - kernels);
  shutdown();
  say("streams made ", count({"cudaStreamCreateWithPriority"}) - 1, ", communicators destroyed ",
      count({"ncclCommDestroy"}), ", aborted ", count({"ncclCommAbort"}));
}

// Rank 1's stream is 250 ms late for one op, while no host is.
void traced(const Arguments& /*arguments*/) {
  start();
  const std::vector<Tensor> tensors(12);
  for (int i = 0; i < 5; ++i) step(tensors);
  tensors.back().last();
  std::optional<Gate> gate;
  if (rank() == 1) gate.emplace(test_stream());
  Work late = runtime().submit(tensors.front().request("late"));
  barrier();
  while (runtime().gpu_backend() == "nccl" && !late.poll()) std::this_thread::yield();
  barrier();
  std::this_thread::sleep_for(250ms);
}

// The stream of the op is held back for a while, which only the vote has to wait for.
void vote_waits(const Arguments& /*arguments*/) {
  start();
  const Tensor tensor;
  runtime().run(tensor.request("warm"));
  tensor.last();
  Gate gate(test_stream());
  runtime().run(tensor.request("w"));
  std::atomic<bool> is_open = false;
  const std::jthread opener([&] {
    std::this_thread::sleep_for(200ms);
    is_open = true;
    gate.open();
  });
  elastic::vote();
  say(who(), is_open ? " has waited" : " has not waited");
}

std::jthread hold_stream(std::chrono::milliseconds time) {
  return std::jthread([time, gate = std::make_shared<Gate>(test_stream())] {
    std::this_thread::sleep_for(time);
    gate->open();
  });
}

// HOW: what becomes of worker 1 in the first round. Each step sums ones.
void recover(const Arguments& arguments) {
  start();
  const std::string& how = arguments.at(0);
  const Tensor tensor;
  const auto set = [&](float value) {
    upload(tensor.memory.get(), std::vector<float>(tensor.count, value).data(), tensor.count * 4);
  };
  std::jthread busy;
  for (bool is_member = elastic::enter(); is_member; is_member = elastic::rejoin()) {
    try {
      elastic::note_resumed();
      for (int i = 0; i < 4; ++i) {
        const bool fails = i == 2 && rank() == 1 && elastic::current_round() == 1;
        if (fails) emulator::set_network(how == "garbled" ? Network::Garbled : Network::Silent);
        set(1);
        if (fails && how == "busy") busy = hold_stream(2300ms);
        runtime().run(tensor.request("w"));
        if (fails && how == "busy") throw Error(ErrorCode::Aborted, "on purpose");
        if (fails && how == "killed") static_cast<void>(std::raise(SIGKILL));
        elastic::vote();
        if (tensor.last() != static_cast<float>(size())) say(who(), " has committed garbage");
        elastic::note_commit();
      }
      elastic::finish();
      break;
    } catch (const Error& error) {
      if (!elastic::is_recoverable(error)) throw;
      elastic::abandon(error.reason());
      emulator::set_network(Network::Working);
    }
  }
  say("communicators made ", emulator::count_calls("ncclCommInitRankConfig"), ", aborted ",
      emulator::count_calls("ncclCommAbort"));
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): a failure of the test.
  run_scenario({{"sum", sum},
                {"own-view", own_view},
                {"other-nccl", other_nccl},
                {"cpu-only", cpu_only},
                {"read-from-host", read_from_host},
                {"fault", fault},
                {"refused-once", refused_once},
                {"lose-peer", lose_peer},
                {"unreachable", unreachable},
                {"stuck-device", stuck_device},
                {"steady", steady},
                {"traced", traced},
                {"vote-waits", vote_waits},
                {"recover", recover},
                {"check-build", [](const Arguments&) { halay_print_build(""); }}},
               argc, argv);
}
