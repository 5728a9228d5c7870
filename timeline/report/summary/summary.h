#pragma once

// What one trace says. Times are microseconds.

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "support/language.h"
#include "timeline/report/summary/cost_table.h"
#include "timeline/report/summary/elastic_summary.h"
#include "timeline/report/summary/filter_check.h"
#include "timeline/report/summary/loader_check.h"
#include "timeline/report/summary/optimizer_facts.h"
#include "timeline/report/summary/optimizer_names.h"
#include "timeline/report/summary/pauses.h"
#include "timeline/report/summary/reader.h"
#include "timeline/report/summary/sums.h"

namespace halay::report {

/// Whether so much time outside the model is a large part of the step.
inline bool is_much_outside(const Sums& step, double time) {
  constexpr double kShare = 0.3, kLeastTime = 1000;
  return time >= std::max(kLeastTime, kShare * step.time());
}

/// The network interface that carried most of a host's data.
struct Link {
  std::string name;
  double bytes_per_second = 0;  ///< As the system reports it. 0 if it does not.
};

/// What a script uses of torch.distributed.
struct TorchDistributed {
  bool process_group = false;  ///< One of Halay's.
  bool ddp = false, fsdp = false;
};

struct RankSummary {
  std::string host;
  int machine = 0;
  int cores = 0;     ///< 0 if unknown, like the next.
  int threads = 0;   ///< How many threads compute.
  std::string gpu;   ///< Its UUID.
  double steps = 0;  ///< How many steps `step` averages. 0 if the rank took too few.
  Sums step;

  /// Its hardware threads: how many, and a hash of their numbers. 0 if unknown, or if they changed.
  std::size_t cpus = 0;
  std::uint64_t cpus_hash = 0;

  std::optional<Link> link;  ///< Only if it has carried the bytes of the batches between hosts.
  std::optional<WholeLoader> whole_loader;

  std::string ending;   ///< The reason in its TIMELINE_END. Empty without one.
  int exit_status = 0;  ///< If it failed after that.
};

/// An op that ended with an error.
struct FailedOp {
  int rank = 0;
  double time = 0;
  double step = 0;    ///< 0 if the rank has ended none.
  std::string error;  ///< Its first line.
};

/// One wait for another rank.
struct LongWait {
  int rank = 0, last_rank = 0;
  double length = 0;
  std::string tensor;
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
  std::optional<Language> language;  ///< A trace without it does not show torch.distributed either.
  bool sees_autograd = false;
  TorchDistributed uses;
  bool has_distributed_optimizer = false;
  std::string backward_place;  ///< The script's line. Empty if unknown.
  bool from_init = false;
  bool is_whole_run = false;      ///< From init() to the shutdown.
  std::set<std::string> endings;  ///< The ranks' reasons. An empty one for a rank without an end.
  std::vector<std::string> notes;
  double dropped = 0;
  Filtered filtered;
  bool has_all_waits = true;  ///< Those for Halay's ops.
  double c10d_ops = 0;        ///< The most that any rank began.
  std::optional<FailedOp> last_failed_op;
  std::optional<FailedOp> left_alone;  ///< The first that needed a rank which had left the job.

  Basis basis = Basis::Whole;
  Sums step;             ///< The mean over ranks and usual steps; with Whole, all of a rank's time.
  double steps = 0;      ///< The most that any rank took, including its first.
  double backwards = 0;  ///< Likewise.
  double all_steps = 0;  ///< With those after the timeline became full.
  std::optional<double> steps_per_epoch;
  bool has_gradients = false;
  bool handles_model = false;  ///< See GradientCheck.

  std::vector<Pause> pauses;
  double step_with_pauses = 0;  ///< The mean time of a step, if those count too.
  double time_in_steps = 0;     ///< The longest that any rank's steps took together, likewise.
  LongWait longest_wait;
  OptimizerNames optimizers;
  std::map<std::string, OptimizerFacts> optimizer_facts;  ///< By suffix.
  /// The last step of PowerSGD's warm-up, if the figures leave out any but the first.
  double low_rank_warm_up = 0;
  bool ends_in_low_rank_warm_up = false;

  /// For each step of a rank, the costliest first.
  std::vector<CostTable::Line> tensors, spans;
  std::map<int, Cost> blame;  ///< The waits that each rank has caused, in all.

  /// The means of runs of `steps_per_point` steps.
  std::vector<Sums> series;
  std::size_t steps_per_point = 1;

  /// In an elastic job, the figures above are those of one round.
  int round = 0;
  std::vector<int> workers;  ///< By rank.
  std::optional<ElasticSummary> elastic;
  std::vector<Summary> other_long_rounds;

  /// Those of the steps that the figures cover.
  Bins usual_bins(const std::vector<Pause>& left_out) const;

  bool has_failed() const;
  bool lacks_ranks() const { return std::cmp_less(ranks.size(), size); }
  /// Whether the file is whole, and that of a job which has not failed.
  bool is_clean() const;
  /// If not, some of what counts as compute may be waiting or communication.
  bool sees_all_waits() const;
  /// "stages", "waits", "tensors" and "batches", as far as some are missing.
  std::vector<std::string> filtered_kinds() const;

  /// Whether advice is to be in the words of torch.distributed, and not in Halay's own.
  bool speaks_torch() const;
  /// What marks a span in the job's code.
  std::string spell_span() const;
  /// The text for the job's language, or both if that is unknown.
  std::string in_language(std::string_view cpp, std::string_view python) const;
  /// The same for one of Halay's own names.
  std::string spell(std::string_view name) const;

  /// Whether any optimizer does.
  bool uses_exchange(OptimizerFacts::Exchange exchange) const;
  /// Whether all are known to send no wider type.
  bool sends_16_bits() const;

  bool on_gpus() const;
  int hosts() const;
  std::optional<double> overlap() const;
  std::optional<double> bus_bytes_per_second() const;
  /// What a host must send, over the time in which large batches move between hosts.
  std::optional<double> link_bytes_per_second() const;
  /// The slowest of the hosts' links that report a speed.
  std::optional<Link> slowest_link() const;
  std::optional<double> batch_fill() const;
};

}  // namespace halay::report
