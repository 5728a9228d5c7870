// Times halay::allreduce_ beside a bare MPI_Allreduce, in turns, on the same float32 tensors.

#include <halay/torch.h>
#include <mpi.h>

#include <chrono>
#include <cstdio>

#include "examples/program.h"

namespace {

constexpr int kRuns = 5;

struct Size {
  const char* label;
  std::int64_t elements;
  int repeats;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

// One run: the median time of a call on the slowest rank, in microseconds.
double time_run(const torch::Tensor& tensor, int repeats, const std::function<void()>& sum) {
  const int ranks = halay::size();
  tensor.fill_(halay::rank() + 1);
  sum();
  if (!tensor.eq(ranks * (ranks + 1) / 2).all().item<bool>()) throw std::runtime_error("wrong sum");

  tensor.zero_();  // Repeated sums of anything else would overflow.
  halay::barrier();
  std::vector<double> times(repeats);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    sum();
    time =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  return halay::allreduce(torch::tensor(median(times)), {.op = halay::Max}).item<double>();
}

void compare() {
  if (halay::size() < 2) throw std::runtime_error("start at least 2 ranks: halayrun -np 2 ...");
  const bool root = halay::rank() == 0;
  root_output() << "Ranks: " << halay::size() << ", back end: " << halay::runtime().cpu_backend()
                << ". Median of " << kRuns << " interleaved runs, in microseconds.\n";
  if (root) std::printf("%8s %14s %14s %7s\n", "size", "halay", "MPI_Allreduce", "ratio");
  for (const Size& size : {Size{"4 B", 1, 2000}, Size{"64 KiB", 16'384, 1000},
                           Size{"1 MiB", 262'144, 300}, Size{"256 MB", 64'000'000, 5}}) {
    const torch::Tensor tensor = torch::empty({size.elements});
    const auto with_halay = [&] { halay::allreduce_(tensor, {.name = "sum", .op = halay::Sum}); };
    const auto with_mpi = [&] {
      MPI_Allreduce(MPI_IN_PLACE, tensor.data_ptr(), static_cast<int>(size.elements), MPI_FLOAT,
                    MPI_SUM, MPI_COMM_WORLD);
    };
    std::vector<double> ours, theirs;
    for (int run = 0; run < kRuns; ++run) {
      ours.push_back(time_run(tensor, size.repeats, with_halay));
      theirs.push_back(time_run(tensor, size.repeats, with_mpi));
    }
    if (!root) continue;
    std::printf("%8s %14.1f %14.1f %7.2f\n", size.label, median(ours), median(theirs),
                median(ours) / median(theirs));
  }
}

}  // namespace

int main(int argc, char** argv) {
  return run_program(argc, argv, "Times Halay's allreduce beside a bare MPI_Allreduce.", {},
                     compare);
}
