#include "benchmarks/timing.h"

#include <halay/runtime.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>

namespace bench {

double microseconds(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double median_microseconds(const Step& step, int repeats) {
  for (int i = 0; i < 3; ++i) step();
  std::vector<double> times(repeats);
  for (double& time : times) time = microseconds(step);
  return median(std::move(times));
}

double on_worst_rank(double value) {
  halay::runtime().run({.name = "worst",
                        .signature = {.dtype = halay::DataType::Float64, .op = halay::Max},
                        .input = &value,
                        .output = &value});
  return value;
}

std::vector<double> in_turns(const std::vector<std::function<double()>>& measures, int rounds) {
  std::vector<std::vector<double>> values(measures.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < measures.size(); ++i) values[i].push_back(measures[i]());
  }
  std::vector<double> medians;
  medians.reserve(values.size());
  for (std::vector<double>& each : values)
    medians.push_back(on_worst_rank(median(std::move(each))));
  return medians;
}

void print(const char* format, ...) {  // NOLINT(modernize-avoid-variadic-functions): it is checked.
  if (halay::rank() != 0) return;
  std::va_list arguments;
  va_start(arguments, format);
  static_cast<void>(std::vprintf(format, arguments));
  va_end(arguments);
  static_cast<void>(std::fflush(stdout));
}

}  // namespace bench
