#pragma once

#include <map>
#include <vector>

#include "timeline/report/load/collector.h"
#include "timeline/report/load/round_ledger.h"

namespace halay::report {

/// Reads the trace of an elastic job. Its processes are workers, whose ranks and peers change, so
/// each round is collected like the trace of a fixed job.
class RoundSplitter {
 public:
  /// Whether a file that starts with this event is such a trace.
  static bool is_start(const TraceEvent& event);

  /// Throws BadFile, as Collector does.
  void take(const TraceEvent& event);

  /// That of the round with the most time in steps, with the job's and other long rounds' in it.
  Summary finish();

 private:
  struct Round {
    RoundAccount account;
    Collector collector{};
    bool has_ranks = false;
  };

  struct Seat {
    int round, rank;
  };

  void take_launchers(std::string_view name, const Fields& args);
  void close_oldest();

  std::map<int, Round> open_;
  std::map<int, Seat> seats_;      // By pid, like the next.
  std::map<int, double> dropped_;  // Events.
  RoundLedger ledger_;
  std::vector<Summary> longest_;
  double time_in_steps_ = 0;
  ElasticSummary ending_;
};

}  // namespace halay::report
