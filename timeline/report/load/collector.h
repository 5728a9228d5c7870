#pragma once

#include <cmath>

#include "timeline/report/summary/gradient_check.h"
#include "timeline/report/summary/step_series.h"
#include "timeline/report/summary/summary.h"

namespace halay::report {

/// Adds events up. It relies on the order of a rank's events in the file: that of their ends.
class Collector {
 public:
  static constexpr int kMostRanks = 65'536;

  /// Throws BadFile for a trace of another program, of a later format, or in another order.
  void take(const TraceEvent& event);

  /// For a caller that knows the ranks better than the events' pids do.
  void add_rank(int number, const Fields& args);
  void take_of_rank(int number, const TraceEvent& event);

  Summary finish();

 private:
  // The length of a union of intervals that come in the order of their ends.
  struct IntervalUnion {
    double until = 0;
    double add(double begin, double length) {
      const double from = std::max(begin, until);
      until = std::max(until, begin + length);
      return std::max(until - from, 0.0);
    }
  };

  struct Wait {
    double end, length;
  };

  struct Rank {
    int number = 0;
    RankSummary summary;
    double begin = HUGE_VAL, end = 0;
    Sums sums, at_last_mark;
    StepHistogram steps;         // Without the first.
    bool has_run_model = false;  // In this step.
    Basis basis = Basis::Whole;
    double marks = 0, backwards = 0, dropped = 0;
    std::vector<Wait> waits;  // That no stage has claimed yet.
    double stages_until = 0;
    double all_waits = 0, misplaced_waits = 0;
    GradientCheck gradients;
    LoaderCheck loaders;
    IntervalUnion blocked, moving, between_hosts;
    FilterCheck filter;
    double sampled_until = 0;
    double all_steps = 0;
    Sum last_stage = Sum::Other;
    double backward_end = HUGE_VAL;               // Of the last pass, until the next forward.
    double gradient_bytes = 0, weight_bytes = 0;  // In the batch whose event follows.
    // PowerSGD's exact steps, and the one that sets up the factors.
    StepHistogram warm_up;
    bool is_warming_up = false, has_sent_factors = false;
  };

  void take_known(Rank& rank, const TraceEvent& event);
  void take_process(int number, const Fields& args);
  void take_stage(Rank& rank, std::string_view name, double end, double length, const Fields& args);
  void take_wait(Rank& rank, double begin, double length, const Fields& args);
  void take_instant(Rank& rank, std::string_view name, const Fields& args);
  void take_sample(Rank& rank, double time, const Fields& args);
  void take_error(const Rank& rank, double time, std::string_view error);
  void take_optimizer(Rank& rank, const Fields& args);
  static void take_tensor(Rank& rank, std::string_view name, const Fields& args);
  static void take_optimizers_part(Rank& rank, double begin, double time, const Fields& batch);
  void take_batch(Rank& rank, double begin, const Fields& args);
  void take_paired(Rank& rank, std::string_view name, double end, const Fields& args);
  void take_span(Rank& rank, std::string_view name, const Fields& args);
  void mark(Rank& rank, Basis basis, double time);
  void settle_warm_up(Summary& summary);

  std::map<int, Rank> ranks_;
  Summary whole_;
  CostTable costs_;
  std::uint64_t events_ = 0;
  bool had_unknown_rank_ = false;
  std::array<double, 2> epochs_{}, epoch_steps_{};  // By the spans, and by the ranks' totals.
  Basis plotted_ = Basis::Whole;
  StepSeries series_;
};

}  // namespace halay::report
