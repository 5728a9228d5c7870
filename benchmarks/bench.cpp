// halay-bench's command line.

#include <CLI/CLI.hpp>
#include <cmath>

#include "benchmarks/cases.h"
#include "benchmarks/reports.h"
#include "examples/program.h"

namespace {

using Words = std::vector<std::string>;

// Adds an option that takes some of `all` by name, or the word "all".
template <typename T, typename Name>
CLI::Option* add_choice(CLI::App& app, const std::string& option, const std::vector<T>& all,
                        Name name_of, std::vector<T>& chosen) {
  Words names{"all"};
  for (const T& each : all) names.emplace_back(name_of(each));
  const auto choose = [all, name_of, &chosen](const Words& words) {
    chosen.clear();
    for (const std::string& word : words) {
      std::ranges::copy_if(all, std::back_inserter(chosen),
                           [&](const T& each) { return word == "all" || word == name_of(each); });
    }
  };
  return app.add_option_function<Words>(option, choose)
      ->delimiter(',')
      ->check(CLI::IsMember(names));
}

}  // namespace

int main(int argc, char** argv) try {
  using enum halay::DataType;
  bench::SweepOptions sweep{.collectives = bench::sweepable_collectives(),
                            .dtypes = {Float32, BFloat16, Int64},
                            .sizes = {4, 1 << 10, 1 << 16, 1 << 20, 1 << 24},
                            .seconds = 0.3};
  std::vector<bench::Workload> workloads = bench::all_workloads();
  bool suite = false, costs = false, tuning = false;

  CLI::App app("Times Halay's collectives on CPUs. Start it with halayrun -np N, or with mpirun.");
  const auto name_of = [](auto value) { return halay::name_of(value); };
  const std::array sweep_options{
      add_choice(app, "--collectives", sweep.collectives, name_of, sweep.collectives)
          ->description("Default: all"),
      add_choice(app, "--dtypes", bench::sweepable_dtypes(), name_of, sweep.dtypes)
          ->description("Default: float32,bfloat16,int64"),
      app.add_option("--sizes", sweep.sizes,
                     "Bytes of the largest tensor, up to 16GiB. Default: 4,1KiB,64KiB,1MiB,16MiB")
          ->delimiter(',')
          ->check(CLI::Range(std::size_t{1}, std::size_t{16} << 30).description(""))
          ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description("")),
      app.add_option("--seconds", sweep.seconds, "About how long each line takes. Default: 0.3")
          ->check(CLI::Range(0.0, 3600.0))
          ->check([](const std::string& text) {
            return std::isnan(std::strtod(text.c_str(), nullptr)) ? "is not a number" : "";
          }),
      app.add_flag("--no-mpi", sweep.without_mpi, "Do not time MPI's own collectives"),
      app.add_flag("--shared", sweep.shared, "Also time Halay on tensors in shared memory"),
      app.add_option("--svg", sweep.svg, "Draw the sweep's first dtype in this file")};
  app.add_option("--also-draw", sweep.also_draw,
                 "Files that the --json of benchmarks/peers/collectives.py or strongest wrote")
      ->delimiter(',')
      ->needs(sweep_options.back());
  const std::array reports{
      app.add_flag("--suite", suite, "Instead of the sweep: the workloads of the peer comparison"),
      app.add_flag("--costs", costs, "Instead of the sweep: overheads, idle load and memory"),
      app.add_flag("--tuning", tuning,
                   "Instead of the sweep: the defaults against other settings")};
  CLI::Option* chosen =
      add_choice(app, "--workloads", workloads, std::mem_fn(&bench::Workload::name), workloads)
          ->description("For those three. Default: all");
  int most_repeats = std::numeric_limits<int>::max();
  app.add_option("--repeats", most_repeats,
                 "For those three: at most this many runs of each workload, for a rough figure")
      ->check(CLI::Range(1, 1'000'000).description(""));
  app.add_flag("--json", sweep.json, "Print the sweep or the suite as JSON")
      ->excludes(reports[1], reports[2]);
  reports[0]->excludes(reports[1], reports[2]);
  reports[1]->excludes(reports[2]);
  for (CLI::Option* option : sweep_options)
    option->excludes(reports[0], reports[1], reports[2], chosen);
  app.callback([&] {
    if (chosen->empty() || suite || costs || tuning) return;
    throw CLI::RequiresError("--workloads", "--suite, --costs or --tuning");
  });

  return run_program(argc, argv, app, [&] {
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
