// Ranks that do not train together as they should.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {

MaybeFinding find_no_gradients(const Summary& summary) {
  const bool trains =
      summary.backwards >= kLeastRepeats ||
      (!summary.sees_autograd && (summary.steps >= kLeastRepeats || summary.is_whole_run));
  if (summary.size < 2 || summary.has_gradients || !trains) return {};
  const bool may_use_c10d =
      summary.language ? summary.c10d_ops > 0 : summary.sees_autograd && !summary.handles_model;
  if (may_use_c10d || summary.filtered.any() || summary.lacks_ranks()) return {};
  const bool shows_all = summary.is_whole_run && summary.dropped == 0;
  return Finding{
      "no_gradients", "Halay has reduced no gradient",
      concat("The job has ", counted(summary.size, "rank"),
             summary.backwards > 0
                 ? concat(", each of which ran backward ", counted(summary.backwards, "time"))
                 : "",
             ", but none waited for a reduction that could be of the gradients. Unless another "
             "library averages them, ",
             shows_all ? "" : "or that happens outside the recorded time, ",
             "the ranks do not learn from each other."),
      concat("Wrap the optimizer in ", summary.spell("DistributedOptimizer"),
             ", and call step() on that, not on the inner one.")};
}

MaybeFinding find_unsharded(const Report& report) {
  if (!report.comparison) return {};
  const Comparison& c = *report.comparison;
  if (report.summary.filtered.steps || c.baseline.filtered.steps) return {};
  if (c.work == Comparison::Work::Step || report.summary.size <= c.baseline.size ||
      std::abs(c.steps_after / c.steps_before - 1) > 0.05 || c.speed_up > 1.15 ||
      report.summary.step.compute() < 0.8 * c.baseline.step.compute()) {
    return {};
  }
  return Finding{
      "unsharded", "More ranks are no faster, because each runs the whole data set",
      concat(c.work == Comparison::Work::Epoch ? "An epoch" : "The run", " has ",
             counted(c.steps_after, "step"), " on ", counted(report.summary.size, "rank"), ", and ",
             rounded(c.steps_before), " on ", c.baseline.size, '.'),
      concat("Give each rank its share of the data with ",
             report.summary.in_language(
                 "halay::DistributedSampler",
                 "torch.utils.data.DistributedSampler(data, hvd.size(), hvd.rank())"),
             ". If the ranks have different data already, divide the number of steps by ",
             report.summary.spell("size()"), '.')};
}

}  // namespace halay::report
