#include <halay/runtime.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "benchmarks/cases.h"
#include "benchmarks/reports.h"

namespace bench {
namespace {

using namespace std::chrono_literals;

constexpr int kRounds = 7;

void report(const std::string& what, double value, const char* unit) {
  print("%-66s %8.3f %s\n", what.c_str(), value, unit);
}

std::function<double()> timed(Step step, int repeats) {
  return [step = std::move(step), repeats] { return median_microseconds(step, repeats); };
}

// The percentage of a core that the whole process takes during `step`.
double load_during(const Step& step) {
  halay::barrier();
  const std::clock_t before = std::clock();
  const double elapsed = microseconds(step);
  return on_worst_rank(static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC * 1e8 / elapsed);
}

void report_load() {
  report("processor time when idle", load_during([] { std::this_thread::sleep_for(2s); }),
         "% of a core");
  const Step wait = [] {
    if (halay::rank() == halay::size() - 1) std::this_thread::sleep_for(2s);
    on_worst_rank(0);
  };
  report("processor time while waiting for a late rank", load_during(wait), "% of a core");
}

double resident_mib(std::string_view field) {
  std::ifstream status("/proc/self/status");
  double kib = 0;
  for (std::string word; status >> word;) {
    if (word == field && status >> kib) return kib / 1024;
  }
  throw std::runtime_error("/proc/self/status has no " + std::string(field));
}

// From before init() to the peak, less the tensor. Plain buffers, so LibTorch adds nothing.
void report_memory() {
  constexpr std::int64_t kCount = 64'000'000;
  std::vector<float> values(kCount, 1);
  halay::shutdown();
  const double before = resident_mib("VmRSS:");
  halay::init();
  for (const auto collective : {halay::Collective::Allreduce, halay::Collective::Broadcast}) {
    halay::runtime().run({.signature = {.collective = collective, .shape = {kCount}},
                          .input = values.data(),
                          .output = values.data()});
  }
  report("memory that the runtime takes to reduce and broadcast 256 MB",
         on_worst_rank(resident_mib("VmHWM:") - before), "MiB");
}

void report_broadcast(int repeats) {
  const auto one_number = [repeats](halay::Collective collective) {
    return timed(make_case(collective, halay::DataType::Int32, 4).with_halay, repeats);
  };
  const auto times =
      in_turns({one_number(halay::Collective::Broadcast), one_number(halay::Collective::Allreduce)},
               kRounds);
  report("broadcast of one number, over its allreduce", times[0] / times[1], "x");
}

void report_growth(int repeats) {
  const auto tensors = [repeats](int count) {
    const TensorList list{std::vector<std::int64_t>(count, 64)};
    return timed(make_sums("tiny" + std::to_string(count), list).with_halay, repeats);
  };
  const auto times = in_turns({tensors(10'000), tensors(1000)}, kRounds);
  report("time for each of 10,000 small tensors, over each of 1,000", times[0] / times[1] / 10,
         "x");
}

void report_against_mpi(const Workload& workload, const TensorList& list) {
  const Sums sums = make_sums(workload.name, list);
  if (!sums.with_mpi) return;
  const int repeats = workload.repeats / 3 + 1;
  const auto times =
      in_turns({timed(sums.with_mpi, repeats), timed(sums.with_halay, repeats)}, kRounds);
  report(workload.name + ": speed-up over one MPI_Allreduce for each tensor", times[0] / times[1],
         "x");
}

void report_gradients(const Workload& workload, const TensorList& list) {
  const TensorList whole{{std::reduce(list.counts.begin(), list.counts.end())}};
  const auto times =
      in_turns({timed(make_gradient_step(list, true), 3), timed(make_gradient_step(list, false), 3),
                timed(make_sums("whole", whole).with_halay, 3)},
               kRounds);
  report(workload.name + ": what averaging adds to backward, over one allreduce",
         (times[0] - times[1]) / times[2], "x");
}

// Short turns, and the median of their ratios, since the effect is smaller than the machine's
// noise. The mean of a turn's steps includes those in which events are sent and written.
void report_timeline(const Workload& workload, const Model& model) {
  constexpr int kTurns = 61, kSteps = 12;
  const Step step = make_training_step(model);
  const std::string path = std::filesystem::temp_directory_path() /
                           ("halay-bench-" + std::to_string(getpid()) + ".json");
  const auto turn = [&](bool traced) {
    if (traced) {
      halay::start_timeline(path);
    } else {
      halay::stop_timeline();
    }
    step();
    return on_worst_rank(microseconds([&] {
      for (int i = 0; i < kSteps; ++i) step();
    }));
  };
  std::vector<double> ratios;
  double before = turn(false);
  for (int i = 0; i < kTurns; ++i) {
    const double traced = turn(true), after = turn(false);
    ratios.push_back(2 * traced / (std::exchange(before, after) + after));
  }
  if (halay::rank() == 0) std::filesystem::remove(path);
  report(workload.name + ": a step with the timeline, over one without", median(ratios), "x");
}

}  // namespace

void costs(const std::vector<Workload>& workloads, int most_repeats) {
  report_memory();  // First, since a process has only one peak.
  report_load();
  report_broadcast(std::min(2000, most_repeats));
  report_growth(std::min(10, most_repeats));
  for (const Workload& workload : workloads) {
    if (workload.name == "train-deep") report_timeline(workload, std::get<Model>(workload.what));
    const auto* list = std::get_if<TensorList>(&workload.what);
    if (list == nullptr) continue;
    report_against_mpi(workload, *list);
    if (workload.name == "resnet50") report_gradients(workload, *list);
  }
}

}  // namespace bench
