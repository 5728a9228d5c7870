#pragma once

// How long a step would take with another exchange. docs/report.md has the model, and
// benchmarks/advice.py checks it. Times are microseconds.

#include "timeline/report/summary/summary.h"

namespace halay::report {

struct ShardedForecast {
  double step = 0;
  double update = 0;
  double more_communication = 0;  ///< That is not hidden. It may be negative.
  bool averages_whole = false;    ///< Then the gather comes on top of an allreduce.
};

struct PowerSgdForecast {
  static constexpr int kRank = 4;

  double step = 0;
  double bytes_now = 0, bytes = 0;  ///< Of one set of gradients.
  double arithmetic = 0;
};

/// A part is empty if the option is in use, if it would be refused, or if the trace cannot tell.
struct Forecast {
  std::optional<ShardedForecast> sharded;
  std::optional<PowerSgdForecast> power_sgd;
  std::optional<double> fp16;  ///< The step.
};

Forecast make_forecast(const Summary& summary);

}  // namespace halay::report
