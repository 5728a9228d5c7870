#pragma once

// What one trace says. Times are microseconds.

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "timeline/report/summary/cost_table.h"
#include "timeline/report/summary/reader.h"
#include "timeline/report/summary/sums.h"

namespace halay::report {

/// Whether so much time outside the model is a large part of the step.
inline bool is_much_outside(const Sums& step, double time) {
  constexpr double kShare = 0.3, kLeastTime = 1000;
  return time >= std::max(kLeastTime, kShare * step.time());
}

struct RankSummary {
  std::string host;
  int machine = 0;
  int cores = 0;     ///< 0 if unknown, like the next.
  int threads = 0;   ///< How many threads compute.
  std::string gpu;   ///< Its UUID.
  double steps = 0;  ///< How many steps `step` averages. 0 if the rank took too few.
  Sums step;
};

/// The hardware threads of a machine, by number.
struct Machine {
  std::vector<bool> used;     ///< Whether some rank may run on it.
  std::vector<bool> offered;  ///< Whether the ranks' launcher may run on it.
};

struct Summary {
  std::string path;
  ReadResult reading;
  int size = 0;  ///< Of the job. `ranks` lacks those of which the file has nothing.
  std::map<int, RankSummary> ranks;
  std::map<int, Machine> machines;
  double fusion_threshold = 0;
  bool sees_autograd = false;
  bool is_whole_run = false;      ///< From init() to the shutdown.
  std::set<std::string> endings;  ///< The ranks' reasons. An empty one for a rank without an end.
  std::vector<std::string> notes;
  double dropped = 0;

  Basis basis = Basis::Whole;
  Sums step;             ///< The mean over ranks and steps; with Whole, all of a rank's time.
  double steps = 0;      ///< The most that any rank took, including its first.
  double backwards = 0;  ///< Likewise.
  double all_steps = 0;  ///< With those after the timeline became full.
  std::optional<double> steps_per_epoch;
  bool has_gradients = false;

  /// For each step of a rank, the costliest first.
  std::vector<CostTable::Line> tensors, spans;
  std::map<int, Cost> blame;  ///< The waits that each rank has caused, in all.

  /// The means of runs of `steps_per_point` steps.
  std::vector<Sums> series;
  std::size_t steps_per_point = 1;

  bool on_gpus() const;
  int hosts() const;
  std::optional<double> overlap() const;
  std::optional<double> bus_bytes_per_second() const;
  std::optional<double> batch_fill() const;
};

/// Reads a file in bounded memory. Throws BadFile, but not for one that is truncated or damaged
/// after its first events.
Summary summarize(const std::string& path);

}  // namespace halay::report
