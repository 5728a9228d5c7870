#include <halay/runtime.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "benchmarks/bare_mpi.h"
#include "benchmarks/cases.h"
#include "benchmarks/reports.h"

namespace bench {
namespace {

constexpr int kSweepRounds = 3;

struct Times {
  double halay, mpi, copy;  // Microseconds. MPI's is 0 where it cannot run.
};

// The median of `calls` calls, each on fresh values, begun together, and checked.
double time_checked(const Case& c, const Step& align, const Step& collective, int calls) {
  std::vector<double> times(calls);
  for (double& time : times) {
    c.reset();
    align();
    time = microseconds(collective);
    c.check();
  }
  return median(std::move(times));
}

Times time_case(const Case& c, double seconds) {
  const Step align = [] { halay::barrier({.name = "align"}); };
  const auto halay_calls = [&](int calls) { return time_checked(c, align, c.with_halay, calls); };
  const auto mpi_calls = [&](int calls) {
    return c.with_mpi ? time_checked(c, mpi::barrier, c.with_mpi, calls) : 0;
  };
  const Step once = [&] { halay_calls(1), mpi_calls(1); };
  once();
  const double fit = seconds * 1e6 / kSweepRounds / on_worst_rank(microseconds(once));
  const int calls = static_cast<int>(std::clamp(fit, 1.0, 1000.0));
  const std::vector<double> times =
      in_turns({[&] { return halay_calls(calls); }, [&] { return mpi_calls(calls); },
                [&] { return median_microseconds(c.copy, calls); }},
               kSweepRounds);
  return {times[0], times[1], times[2]};
}

// The share of the result that must cross each rank's link in each direction.
double bus_factor(halay::Collective collective) {
  const double others = 1 - 1.0 / halay::size();
  if (collective == halay::Collective::Broadcast) return others > 0 ? 1 : 0;
  return collective == halay::Collective::Allreduce ? 2 * others : others;
}

void print_heading() {
  print(
      "Ranks: %d, back end: %s. Medians on the slowest rank; every result is checked.\n"
      "algbw is bytes / time. busbw is what each rank's link carries each way, so hold that one "
      "against\nyour link rate: algbw x 2(N-1)/N for an allreduce, whose bytes go out to be summed "
      "and come back,\nwhich halves algbw as N grows. A broadcast has x 1, an allgather x (N-1)/N. "
      "1 MB/s is 8 Mbit/s.\n\n",
      halay::size(), std::string(halay::runtime().cpu_backend()).c_str());
  print("%-10s %-10s %10s %11s %10s %10s %11s %8s %10s\n", "collective", "dtype", "bytes",
        "time us", "algbw MB/s", "busbw MB/s", "MPI us", "speed-up", "memcpy us");
}

}  // namespace

void sweep(const SweepOptions& options) {
  if (!options.json) print_heading();
  auto lines = nlohmann::ordered_json::array();
  for (const halay::Collective collective : options.collectives) {
    for (const halay::DataType dtype : options.dtypes) {
      for (const std::size_t size : options.sizes) {
        const Case c = make_case(collective, dtype, size);
        const Times times = time_case(c, options.seconds);
        const std::string name(halay::name_of(collective)), type(halay::name_of(dtype));
        const double algbw = static_cast<double>(c.bytes) / times.halay;
        const double busbw = algbw * bus_factor(collective);
        if (options.json) {
          lines.push_back({{"collective", name},
                           {"dtype", type},
                           {"bytes", c.bytes},
                           {"us", times.halay},
                           {"algbw_mb_s", algbw},
                           {"busbw_mb_s", busbw},
                           {"mpi_us", c.with_mpi ? nlohmann::ordered_json(times.mpi) : nullptr},
                           {"memcpy_us", times.copy}});
          continue;
        }
        print("%-10s %-10s %10zu %11.1f %10.2f %10.2f ", name.c_str(), type.c_str(), c.bytes,
              times.halay, algbw, busbw);
        if (c.with_mpi) {
          print("%11.1f %7.2fx %10.1f\n", times.mpi, times.mpi / times.halay, times.copy);
        } else {
          print("%11s %8s %10.1f\n", "-", "-", times.copy);
        }
      }
    }
  }
  if (options.json) print("%s\n", lines.dump().c_str());
}

}  // namespace bench
