// halay-bench's command line.

#include <algorithm>
#include <iterator>
#include <limits>

#include "benchmarks/cases.h"
#include "benchmarks/reports.h"
#include "examples/program.h"

namespace {

template <typename T>
std::string_view option_name(const T& value) {
  return halay::name_of(value);
}

std::string_view option_name(const bench::Workload& workload) {
  return workload.name;
}

// The words that choose among `all`.
template <typename T>
cli::Words choices(const std::vector<T>& all) {
  cli::Words names{"all"};
  for (const T& each : all) names.emplace_back(option_name(each));
  return names;
}

template <typename T>
std::vector<T> chosen(const std::vector<T>& all, const cli::Words& words) {
  std::vector<T> some;
  for (const std::string& word : words) {
    std::ranges::copy_if(all, std::back_inserter(some),
                         [&](const T& each) { return word == "all" || word == option_name(each); });
  }
  return some;
}

}  // namespace

int main(int argc, char** argv) try {
  bench::SweepOptions sweep{.collectives = bench::sweepable_collectives(),
                            .dtypes = bench::sweepable_dtypes(),
                            .sizes = {4, 1 << 10, 1 << 16, 1 << 20, 1 << 24},
                            .seconds = 0.3};
  std::vector<bench::Workload> workloads = bench::all_workloads();
  cli::Words collectives{"all"}, dtypes{"float32", "bfloat16", "int64"}, workload_names{"all"};
  bool suite = false, costs = false, tuning = false;
  int most_repeats = std::numeric_limits<int>::max();

  const cli::Words reports{"--suite", "--costs", "--tuning"};
  const std::vector<cli::Option> sweep_options{
      {"--collectives", cli::choice(collectives, choices(sweep.collectives)), "What to time",
       reports},
      {"--dtypes", cli::choice(dtypes, choices(sweep.dtypes)), "The tensors' types", reports},
      {"--sizes", cli::sizes(sweep.sizes, std::size_t{16} << 30),
       "Bytes of the largest tensor, up to 16GiB. Default: 4,1KiB,64KiB,1MiB,16MiB", reports},
      {"--seconds", cli::number(sweep.seconds, 0.0, 3600.0), "About how long each line takes",
       reports},
      {"--no-mpi", cli::flag(sweep.without_mpi), "Do not time MPI's own collectives", reports},
      {"--shared", cli::flag(sweep.shared), "Also time Halay on tensors in shared memory", reports},
      {"--svg", cli::text(sweep.svg, "FILE"), "Draw the sweep's first dtype in this file", reports},
      {.names = "--also-draw",
       .target = cli::text(sweep.also_draw, "FILE"),
       .help = "Files that the --json of benchmarks/peers/collectives.py or strongest wrote",
       .needs = {"--svg"}},
      {"--json",
       cli::flag(sweep.json),
       "Print the sweep or the suite as JSON",
       {"--costs", "--tuning"}}};
  const std::vector<cli::Option> report_options{
      {"--suite",
       cli::flag(suite),
       "The workloads of the peer comparison",
       {"--costs", "--tuning"}},
      {"--costs", cli::flag(costs), "Overheads, idle load and memory", {"--tuning"}},
      {"--tuning", cli::flag(tuning), "The defaults against other settings"},
      {.names = "--workloads",
       .target = cli::choice(workload_names, choices(workloads)),
       .help = "What these reports run",
       .needs = reports},
      {"--repeats", cli::number(most_repeats, 1, 1'000'000),
       "At most this many runs of each workload, for a rough figure"}};
  const cli::Program program{
      "halay-bench",
      "Times Halay's collectives on CPUs. Start it with halayrun -np N, or with mpirun.",
      {{"The sweep", sweep_options}, {"One report instead of the sweep", report_options}}};

  return run_program(argc, argv, program, [&] {
    sweep.collectives = chosen(sweep.collectives, collectives);
    sweep.dtypes = chosen(sweep.dtypes, dtypes);
    workloads = chosen(workloads, workload_names);
    for (bench::Workload& workload : workloads) {
      workload.repeats = std::min(workload.repeats, most_repeats);
    }
    if (suite) {
      bench::suite(workloads, sweep.json);
    } else if (costs) {
      bench::costs(workloads, most_repeats);
    } else if (tuning) {
      bench::tuning(workloads);
    } else {
      bench::sweep(sweep);
    }
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
