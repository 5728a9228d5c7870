#include <halay/runtime.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>

#include "benchmarks/bare_mpi.h"
#include "benchmarks/cases.h"
#include "benchmarks/chart.h"
#include "benchmarks/points.h"
#include "benchmarks/reports.h"
#include "support/text.h"

namespace bench {
namespace {

constexpr int kSweepRounds = 3;

struct Times {
  double halay, shared, mpi, copy;  // Microseconds, or 0 for what was not timed.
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

Times time_case(const Case& c, const std::optional<Case>& shared, double seconds) {
  const Step align = [] { halay::barrier({.name = "align"}); };
  const auto halay_calls = [&](int calls) { return time_checked(c, align, c.with_halay, calls); };
  const auto shared_calls = [&](int calls) {
    return shared ? time_checked(*shared, align, shared->with_halay, calls) : 0;
  };
  const auto mpi_calls = [&](int calls) {
    return c.with_mpi ? time_checked(c, mpi::barrier, c.with_mpi, calls) : 0;
  };
  const Step once = [&] {
    halay_calls(1);
    shared_calls(1);
    mpi_calls(1);
  };
  once();
  const double fit = seconds * 1e6 / kSweepRounds / on_worst_rank(microseconds(once));
  const int calls = static_cast<int>(std::clamp(fit, 1.0, 1000.0));
  const std::vector<double> times = in_turns(
      {[&] { return halay_calls(calls); }, [&] { return shared_calls(calls); },
       [&] { return mpi_calls(calls); }, [&] { return median_microseconds(c.copy, calls); }},
      kSweepRounds);
  return {times[0], times[1], times[2], times[3]};
}

// The share of the bytes that must cross the busiest rank's link in one direction.
double bus_factor(halay::Collective collective) {
  using enum halay::Collective;
  const double others = 1 - 1.0 / halay::size();
  if (collective == Broadcast || collective == Reduce || collective == Send) {
    return others > 0 ? 1 : 0;
  }
  return collective == Allreduce ? 2 * others : others;
}

void print_heading(bool shared) {
  print(
      "Ranks: %d, back end: %s. Medians on the slowest rank; every result is checked.\n"
      "algbw is bytes / time. busbw is what the busiest rank's link carries, so hold that one "
      "against\nyour link rate: algbw x 2(N-1)/N for an allreduce, whose bytes go out to be summed "
      "and come back,\nwhich halves algbw as N grows. A broadcast, a reduce and a send have x 1, "
      "the others x (N-1)/N.\n1 MB/s is 8 Mbit/s.\n\n",
      halay::size(), std::string(halay::runtime().cpu_backend()).c_str());
  print("%-13s %-10s %10s %11s %10s %10s %11s %8s %10s", "collective", "dtype", "bytes", "time us",
        "algbw MB/s", "busbw MB/s", "MPI us", "speed-up", "memcpy us");
  if (shared) print(" %10s %9s", "shared us", "/ memcpy");
  print("\n");
}

struct Line {
  halay::Collective collective;
  std::string dtype;
  std::size_t bytes;
  Times times;

  std::string name() const { return std::string(halay::name_of(collective)); }
  double algbw() const { return static_cast<double>(bytes) / times.halay; }
  double busbw() const { return algbw() * bus_factor(collective); }
};

void print_line(const Line& line) {
  const Times& times = line.times;
  print("%-13s %-10s %10zu %11.1f %10.2f %10.2f ", line.name().c_str(), line.dtype.c_str(),
        line.bytes, times.halay, line.algbw(), line.busbw());
  if (times.mpi > 0) {
    print("%11.1f %7.2fx %10.1f", times.mpi, times.mpi / times.halay, times.copy);
  } else {
    print("%11s %8s %10.1f", "-", "-", times.copy);
  }
  if (times.shared > 0) print(" %10.1f %9.2f", times.shared, times.shared / times.copy);
  print("\n");
}

void print_json(const std::vector<Line>& lines) {
  const auto or_null = [](double us) { return us > 0 ? nlohmann::ordered_json(us) : nullptr; };
  auto objects = nlohmann::ordered_json::array();
  for (const Line& line : lines) {
    const Times& times = line.times;
    objects.push_back({{"collective", line.name()},
                       {"backend", halay::runtime().cpu_backend()},
                       {"dtype", line.dtype},
                       {"bytes", line.bytes},
                       {"us", times.halay},
                       {"algbw_mb_s", line.algbw()},
                       {"busbw_mb_s", line.busbw()},
                       {"mpi_us", or_null(times.mpi)},
                       {"shared_us", or_null(times.shared)},
                       {"memcpy_us", times.copy}});
  }
  print("%s\n", objects.dump().c_str());
}

std::vector<Line> measure(const SweepOptions& options) {
  std::vector<Line> lines;
  const auto add = [&](halay::Collective collective, halay::DataType dtype, std::size_t size) {
    Case c = make_case(collective, dtype, size);
    if (options.without_mpi) c.with_mpi = nullptr;
    std::optional<Case> shared;
    if (options.shared && c.bytes > 0) shared = make_case(collective, dtype, size, Memory::Shared);
    lines.push_back({collective, std::string(c.bytes > 0 ? halay::name_of(dtype) : "-"), c.bytes,
                     time_case(c, shared, options.seconds)});
    if (!options.json) print_line(lines.back());
  };
  for (const halay::Collective collective : options.collectives) {
    if (collective == halay::Collective::Send && halay::size() == 1) continue;
    if (collective == halay::Collective::Barrier) {
      add(collective, options.dtypes.front(), 0);
      continue;
    }
    for (const halay::DataType dtype : options.dtypes) {
      for (const std::size_t size : options.sizes) add(collective, dtype, size);
    }
  }
  return lines;
}

// The other libraries' points count only for the collectives and the range of sizes that were
// swept.
std::string draw(const std::vector<Line>& lines, const std::vector<Point>& others,
                 const std::string& dtype) {
  std::vector<Point> points;
  for (const Line& line : lines) {
    if (line.dtype != dtype) continue;
    points.push_back({"Halay (C++)", line.name(), dtype, line.bytes, line.times.halay});
    points.push_back({"Halay (C++), shared", line.name(), dtype, line.bytes, line.times.shared});
    points.push_back({"MPI (C++)", line.name(), dtype, line.bytes, line.times.mpi});
    points.push_back({kReference, line.name(), dtype, line.bytes, line.times.copy});
  }
  std::erase_if(points, [](const Point& point) { return point.microseconds <= 0; });
  std::ranges::copy_if(others, std::back_inserter(points), [&](const Point& point) {
    bool has_smaller = false, has_larger = false;
    for (const Line& line : lines) {
      if (line.name() != point.collective || line.dtype != point.dtype) continue;
      has_smaller |= line.bytes < 2 * point.bytes;  // The sweep rounds sizes up.
      has_larger |= line.bytes >= point.bytes;
    }
    return point.dtype == dtype && has_smaller && has_larger;
  });
  return chart(
      halay::concat("GB/s over the size of the largest tensor: ", dtype, ", ", halay::size(),
                    halay::size() == 1 ? " rank, " : " ranks, ", halay::runtime().cpu_backend()),
      points);
}

void write(const std::string& path, const std::string& text, std::ios::openmode mode) {
  std::ofstream file(path, mode);
  file << text << std::flush;
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path);
}

}  // namespace

void sweep(const SweepOptions& options) {
  const bool draws = !options.svg.empty() && halay::rank() == 0;
  std::vector<Point> others;
  if (draws) {  // A bad path shows before the sweep, which can take minutes.
    others = read_points(options.also_draw);
    write(options.svg, "", std::ios::app);
  }
  if (!options.json) print_heading(options.shared);
  const std::vector<Line> lines = measure(options);
  if (options.json) print_json(lines);
  if (draws) {
    const std::string dtype(halay::name_of(options.dtypes.front()));
    write(options.svg, draw(lines, others, dtype), std::ios::trunc);
  }
}

}  // namespace bench
