// halay-gpu-bench: pack and unpack beside a device-to-device copy, and Halay's allreduce beside
// blocking calls of NCCL. Every result is checked.

#include <halay/runtime.h>
#include <nccl.h>

#include <iomanip>
#include <iostream>

#include "benchmarks/bare_mpi.h"
#include "benchmarks/one_card.h"
#include "benchmarks/timing.h"
#include "benchmarks/workloads.h"
#include "runtime/backends/gpu/nccl/kernels.h"
#include "runtime/backends/gpu/nccl/plan.h"
#include "support/command_line.h"

namespace bench {
namespace {

namespace cli = halay::cli;
using halay::cuda::Copy;

constexpr int kMissedTarget = 3;  // The exit status.

void check(cudaError_t code) {
  if (code != cudaSuccess) throw std::runtime_error(cudaGetErrorString(code));
}

void check(ncclResult_t code) {
  if (code == ncclInProgress)
    throw std::runtime_error("the baseline must block; unset NCCL_COMM_BLOCKING");
  if (code != ncclSuccess) throw std::runtime_error(ncclGetErrorString(code));
}

// Float32 tensors in one allocation, aligned as LibTorch's allocator aligns them.
class Tensors {
 public:
  Tensors(const std::vector<std::int64_t>& counts, cudaStream_t stream) : stream_(stream) {
    const auto room = [](std::int64_t count) { return (count * 4 + 511) / 512 * 512; };
    for (const std::int64_t count : counts) bytes_ += room(count);
    void* memory = nullptr;
    check(cudaMalloc(&memory, bytes_));
    memory_ = std::shared_ptr<void>(memory, cudaFree);
    std::byte* next = data();
    for (const std::int64_t count : counts) {
      lane_.append(next, next, count * 4);
      next += room(count);
    }
  }

  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  const halay::Lane& lane() const { return lane_; }

  void fill(float value) const {
    const std::vector<float> values(bytes_ / 4, value);
    check(cudaMemcpyAsync(data(), values.data(), bytes_, cudaMemcpyHostToDevice, stream_));
    check(cudaStreamSynchronize(stream_));
  }

  void expect(float value) const {
    std::vector<float> values(bytes_ / 4);
    check(cudaMemcpyAsync(values.data(), data(), bytes_, cudaMemcpyDeviceToHost, stream_));
    check(cudaStreamSynchronize(stream_));
    for (const halay::Piece& piece : lane_.pieces) {
      const std::span part(values.data() + (piece.output - data()) / 4, piece.bytes / 4);
      if (std::ranges::count(part, value) != std::ssize(part))
        throw std::runtime_error("a result is wrong");
    }
  }

 private:
  cudaStream_t stream_;
  std::size_t bytes_ = 0;
  std::shared_ptr<void> memory_;
  halay::Lane lane_;
};

std::vector<std::int64_t> counts_of(const std::string& name) {
  for (const Workload& workload : all_workloads()) {
    const auto* list = std::get_if<TensorList>(&workload.what);
    if (workload.name == name && list != nullptr) return list->counts;
  }
  throw std::runtime_error("there is no list of tensors called " + name);
}

// MPI's barrier leaves Halay's engine as it is, and so favours neither side.
void align_ranks() {
  if (mpi::is_running()) {
    mpi::barrier();
  } else {
    halay::barrier();
  }
}

// From the first call until the device is done, on the slowest rank if `together`.
double time_of(const std::function<void()>& queue, cudaStream_t stream, int repeats,
               bool together) {
  std::vector<double> times;
  for (int i = 0; i < repeats; ++i) {
    if (together) align_ranks();
    const double time = microseconds([&] {
      queue();
      check(cudaStreamSynchronize(stream));
    });
    times.push_back(together ? on_worst_rank(time) : time);
  }
  return median(times);
}

// False if one has less than `target` percent of the copy's rate.
bool compare_copies(const std::string& name, double target, cudaStream_t stream, int repeats) {
  const Tensors tensors(counts_of(name), stream), buffer({halay::cuda::kBufferBytes / 4}, stream);
  const Tensors twin({static_cast<std::int64_t>(tensors.lane().bytes / 4)}, stream);
  halay::cuda::Plan plan({buffer.data(), halay::cuda::kBufferBytes}, 1);
  std::vector<halay::cuda::Load> loads;
  for (plan.start({}, tensors.lane()); !plan.is_last(); loads.push_back(plan.load()))
    plan.advance();
  const auto run = [&](const std::vector<Copy>& copies, double factor) {
    check(launch_copies(copies, halay::DataType::Float32, factor, stream));
  };
  check(halay::cuda::load_kernels());
  tensors.fill(3);
  for (const auto& load : loads) run(load.packs, 2), run(load.unpacks, 2);
  tensors.expect(12);

  // Back to back, so that the launch of the first and the wait for the last count for little.
  const auto each = [&](const std::function<void()>& queue) {
    return time_of(
               [&] {
                 for (int i = 0; i < repeats; ++i) queue();
               },
               stream, std::min(repeats, 5), false) /
           repeats;
  };
  const double copy = each([&] {
    check(cudaMemcpyAsync(twin.data(), tensors.data(), tensors.lane().bytes,
                          cudaMemcpyDeviceToDevice, stream));
  });
  std::cout << name << ": " << tensors.lane().pieces.size() << " tensors, " << tensors.lane().bytes
            << " bytes\n  one device-to-device copy " << copy << " us\n";
  bool met = true;
  for (const bool packing : {true, false}) {
    const double time = each([&] {
      for (const auto& load : loads) run(packing ? load.packs : load.unpacks, 0.5);
    });
    const double percent = 100 * copy / time;
    std::cout << (packing ? "  pack " : "  unpack ") << time << " us, " << percent
              << "% of the copy's rate: the target of " << target << "% is "
              << (percent >= target ? "met\n" : "MISSED\n");
    met &= percent >= target;
  }
  return met;
}

// A blocking communicator that is called directly, as PyTorch's is.
class BareNccl {
 public:
  explicit BareNccl(cudaStream_t stream) : stream_(stream) {
    ncclUniqueId id{};
    if (halay::rank() == 0) check(ncclGetUniqueId(&id));
    halay::runtime().run({.name = "id",
                          .signature = {.collective = halay::Collective::Broadcast,
                                        .dtype = halay::DataType::UInt8,
                                        .shape = {sizeof(id)}},
                          .input = &id,
                          .output = &id});
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    check(ncclCommInitRankConfig(&comm_, halay::size(), id, halay::rank(), &config));
  }
  BareNccl(const BareNccl&) = delete;
  BareNccl& operator=(const BareNccl&) = delete;
  ~BareNccl() { ncclCommAbort(comm_); }

  void sum(const halay::Lane& lane, bool grouped) {
    if (grouped) check(ncclGroupStart());
    for (const halay::Piece& piece : lane.pieces) {
      check(ncclAllReduce(piece.input, piece.output, piece.bytes / 4, ncclFloat32, ncclSum, comm_,
                          stream_));
    }
    if (grouped) check(ncclGroupEnd());
  }

 private:
  cudaStream_t stream_;
  ncclComm_t comm_ = nullptr;
};

void compare_sums(const std::string& name, int gpu, BareNccl& bare, cudaStream_t stream,
                  int repeats) {
  const Tensors tensors(counts_of(name), stream);
  std::vector<halay::Request> requests;
  for (const halay::Piece& piece : tensors.lane().pieces) {
    requests.push_back({.name = name + '.' + std::to_string(requests.size()),
                        .signature = {.shape = {static_cast<std::int64_t>(piece.bytes / 4)},
                                      .op = halay::Sum,
                                      .device = halay::DeviceKind::Cuda},
                        .input = piece.input,
                        .output = piece.output,
                        .device_index = gpu,
                        .stream = stream});
  }
  const auto with_halay = [&] {
    if (requests.size() == 1) {
      halay::runtime().run(requests.front());
      return;
    }
    std::vector<halay::Work> works;
    works.reserve(requests.size());
    for (const halay::Request& request : requests)
      works.push_back(halay::runtime().submit(request));
    for (halay::Work& work : works) work.wait(stream);
  };
  const auto checked_time = [&](const std::function<void()>& queue) {
    tensors.fill(static_cast<float>(halay::rank() + 1));
    queue();
    tensors.expect(static_cast<float>(halay::size() * (halay::size() + 1)) / 2);
    tensors.fill(0);
    return time_of(queue, stream, repeats, true);
  };
  const double fused = checked_time(with_halay);
  const double single = checked_time([&] { bare.sum(tensors.lane(), false); });
  const double grouped = checked_time([&] { bare.sum(tensors.lane(), true); });
  if (halay::rank() != 0) return;
  std::cout << std::left << std::setw(10) << name << std::right << std::setw(14) << fused
            << std::setw(14) << single << std::setw(14) << grouped << std::setw(14)
            << std::setprecision(2) << std::min(single, grouped) / fused << std::setprecision(1)
            << '\n';
}

// Starts Halay only so that one rank prints, before another's exit ends the job.
void print_once(std::ostream& out, const std::string& text) {
  halay::init();
  if (halay::rank() == 0) out << text << std::flush;
  halay::shutdown();
}

int run(int argc, char** argv) {
  std::string packed = "resnet50";
  std::vector<std::string> summed{"scalar", "1MiB", "16MiB", "resnet50"};
  int repeats = 20;
  double target = 85;
  cli::Words lists;
  for (const Workload& workload : all_workloads()) {
    if (std::holds_alternative<TensorList>(workload.what)) lists.push_back(workload.name);
  }
  const std::vector<cli::Option> options{
      {"--pack", cli::choice(packed, {"resnet50", "tiny1000"}),
       "The list of tensors to pack and unpack"},
      {"--sum", cli::choice(summed, lists), "The workloads to sum"},
      {"--target", cli::number(target, 0.0, 1e9),
       "Percent of a copy's rate that pack and unpack must reach, or the status is 3"},
      {"--repeats", cli::positive(repeats), "Timed runs for each figure"}};
  const cli::Program program{
      "halay-gpu-bench",
      "Times Halay's kernels and its allreduce on GPUs. Start it with halayrun -np N.",
      {{"Options", options}}};
  try {
    const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
    if (!answer.empty()) {
      print_once(std::cout, answer);
      return 0;
    }
  } catch (const cli::UsageError& error) {
    print_once(std::cerr, program.name + ": " + error.what() + '\n');
    return cli::UsageError::kExitCode;
  }

  const Seat seat = take_seat();
  if (seat.gpu < 0) {
    std::cout << "Skipped: this needs a GPU.\n";
    return 77;
  }
  halay::Settings settings = halay::Settings::from_environment();
  settings.gpu_operations = halay::GpuOperations::Nccl;
  halay::init(settings);
  check(cudaSetDevice(seat.gpu));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  std::cout << std::fixed << std::setprecision(1);
  halay::barrier();
  const int status =
      halay::rank() != 0 || compare_copies(packed, target, stream, repeats) ? 0 : kMissedTarget;
  halay::barrier();
  if (halay::size() == 1) return status;

  if (halay::rank() == 0) {
    std::cout << "\nSums on " << halay::size()
              << " ranks, median microseconds until the device is done.\n"
              << (seat.shared ? "The ranks take turns on a card and use sockets, so this is not "
                                "NCCL's real speed.\n"
                              : "")
              << "workload           Halay  NCCL, a loop NCCL, a group  NCCL / Halay\n";
  }
  BareNccl bare(stream);
  for (const std::string& name : summed) compare_sums(name, seat.gpu, bare, stream, repeats);
  std::cout.flush();
  halay::barrier();
  return status;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  try {
    return bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << std::string("halay-gpu-bench: ") + error.what() + '\n';
    return 1;
  }
}
