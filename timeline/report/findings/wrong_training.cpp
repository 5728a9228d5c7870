// Ranks that do not train together as they should.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

// Ranks that each hold a part of the model exchange activations, and need reduce no gradient.
bool may_split_the_model(const Summary& summary) {
  return summary.uses.process_group &&
         (summary.step[Sum::PairedOps] > 0 || summary.step[Sum::StepsReducing] >= 0.5);
}

std::string advise_on_wrapping(const Summary& summary) {
  if (!summary.speaks_torch()) {
    return concat("Wrap the optimizer in ", summary.spell("DistributedOptimizer"),
                  ", and call step() on that, not on the inner one.");
  }
  if (summary.uses.ddp) {
    return "Call the DistributedDataParallel wrapper in training, and not the module inside it. "
           "Run the last forward and backward of each step outside no_sync().";
  }
  return "Wrap the model, as in model = DistributedDataParallel(model), and call the wrapper, not "
         "the module inside it. init_process_group() alone averages nothing.";
}

// Ranks with data sets of their own, or with a split model, rightly use no DistributedSampler.
MaybeFinding find_whole_loader(const Summary& summary) {
  const std::optional<WholeLoader>& loader = summary.ranks.begin()->second.whole_loader;
  const bool is_data_parallel =
      summary.uses.ddp || summary.uses.fsdp || summary.step[Sum::Synchronize] > 0;
  if (!loader || summary.size < 2 || summary.lacks_ranks() || !is_data_parallel ||
      !std::ranges::all_of(
          summary.ranks, [&](const auto& rank) { return rank.second.whole_loader == loader; })) {
    return {};
  }
  return Finding{
      "unsharded", "More ranks do not shorten an epoch, because each runs the whole data set",
      concat("On each of the ", summary.size, " ranks, the DataLoader of the loop",
             at_place(loader->place), " draws all ", counted(loader->samples, "sample"), " with a ",
             as_name(loader->sampler), ", and the ranks' data sets look the same."),
      "Give the DataLoader sampler=DistributedSampler(dataset) in place of shuffle=True, and call "
      "sampler.set_epoch(epoch) before each epoch."};
}

}  // namespace

MaybeFinding find_no_gradients(const Summary& summary) {
  const bool trains =
      summary.backwards >= kLeastRepeats ||
      (!summary.sees_autograd && (summary.steps >= kLeastRepeats || summary.is_whole_run));
  if (summary.size < 2 || summary.has_gradients || !trains || may_split_the_model(summary))
    return {};
  const bool may_use_c10d =
      summary.language ? summary.c10d_ops > 0 : summary.sees_autograd && !summary.handles_model;
  if (may_use_c10d || summary.filtered.any() || summary.lacks_ranks()) return {};
  const bool shows_all = summary.is_whole_run && summary.dropped == 0;
  return Finding{
      "no_gradients", "Halay has reduced no gradient",
      concat("The job has ", counted(summary.size, "rank"),
             summary.backwards > 0
                 ? concat(", each of which ran backward ", counted(summary.backwards, "time"),
                          at_place(summary.backward_place))
                 : "",
             ", but none waited for a reduction that could be of the gradients. Unless another "
             "library averages them, ",
             shows_all ? "" : "or that happens outside the recorded time, ",
             "the ranks do not learn from each other."),
      advise_on_wrapping(summary)};
}

MaybeFinding find_unsharded(const Report& report) {
  if (MaybeFinding found = find_whole_loader(report.summary)) return found;
  if (!report.comparison) return {};
  const Comparison& c = *report.comparison;
  if (report.summary.filtered.steps || c.baseline.filtered.steps) return {};
  if (c.work == Comparison::Work::Step || report.summary.size <= c.baseline.size ||
      std::abs(c.steps_after / c.steps_before - 1) > 0.05 || c.speed_up > 1.15 ||
      report.summary.step.compute() < 0.8 * c.baseline.step.compute()) {
    return {};
  }
  const bool speaks_torch = report.summary.speaks_torch();
  return Finding{
      "unsharded", "More ranks are no faster, because each runs the whole data set",
      concat(c.work == Comparison::Work::Epoch ? "An epoch" : "The run", " has ",
             counted(c.steps_after, "step"), " on ", counted(report.summary.size, "rank"), ", and ",
             rounded(c.steps_before), " on ", c.baseline.size, '.'),
      concat("Give each rank its share of the data with ",
             speaks_torch
                 ? "DataLoader(dataset, sampler=DistributedSampler(dataset))"
                 : report.summary.in_language(
                       "halay::DistributedSampler",
                       "torch.utils.data.DistributedSampler(data, hvd.size(), hvd.rank())"),
             ". If the ranks have different data already, divide the number of steps by ",
             speaks_torch ? "dist.get_world_size()" : report.summary.spell("size()"), '.')};
}

}  // namespace halay::report
