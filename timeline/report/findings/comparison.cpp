#include "timeline/report/findings/report.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

std::string explain_step(const Summary& before, const Summary& after) {
  const double growth = after.step.time() - before.step.time();
  const auto change = [](double time) { return (time < 0 ? "-" : "+") + as_time(std::abs(time)); };
  const double compute = after.step.compute() - before.step.compute();
  if (!before.sees_all_waits() || !after.sees_all_waits())
    return concat("A step takes ", as_time(std::abs(growth)), growth < 0 ? " less." : " more.");
  std::string text =
      concat("A step takes ", as_time(std::abs(growth)),
             growth < 0 ? " less: " : " more: ", "compute ", change(compute), ", communication ",
             change(after.step.communication() - before.step.communication()), ", waiting ",
             change(after.step.waiting() - before.step.waiting()), '.');
  if (compute <= 0.1 * before.step.time()) return text;
  const int threads = after.ranks.begin()->second.threads,
            had = before.ranks.begin()->second.threads;
  if (threads > 0 && threads < had) {
    text += concat(" A rank computes on ", counted(threads, "thread"), ", against ", had, '.');
  } else if (after.size > before.size) {
    text +=
        " Compute grows where ranks share cores or memory, or where the reduction runs beside "
        "backward.";
  }
  return text;
}

}  // namespace

Comparison compare(Summary baseline, const Summary& summary) {
  for (const Summary* each : {&std::as_const(baseline), &summary}) {
    if (each->basis != Basis::Whole && each->step.time() > 0) continue;
    throw BadFile(quote(each->path) + " has fewer than two steps, so it cannot be compared");
  }
  Comparison c{.baseline = std::move(baseline), .explanation = {}};
  const Summary& before = c.baseline;
  const double more_ranks = static_cast<double>(summary.size) / before.size;
  c.step_efficiency = before.step.time() / summary.step.time();
  std::string work;
  if (before.steps_per_epoch && summary.steps_per_epoch) {
    c.work = Comparison::Work::Epoch;
    c.steps_before = *before.steps_per_epoch;
    c.steps_after = *summary.steps_per_epoch;
    work = "An epoch";
  } else if (before.is_whole_run && summary.is_whole_run) {
    c.work = Comparison::Work::Run;
    c.steps_before = before.all_steps;
    c.steps_after = summary.all_steps;
    work = "The run";
  } else {
    c.steps_before = more_ranks;
  }
  // An epoch or a run has its checkpoints and evaluations in it.
  const double step_before = work.empty() ? before.step.time() : before.step_with_pauses;
  const double step_after = work.empty() ? summary.step.time() : summary.step_with_pauses;
  c.speed_up = step_before / step_after * c.steps_before / c.steps_after;
  c.efficiency = c.speed_up / more_ranks;
  c.explanation = explain_step(before, summary) + ' ';
  if (work.empty()) {
    c.explanation +=
        concat("The traces show neither whole runs nor whole epochs (a ", summary.spell_span(),
               " named \"epoch\"), so each rank's step is taken to do the same work in both.");
  } else {
    c.explanation +=
        concat(work, " takes ", counted(c.steps_after, "step"), " and ",
               as_time(c.steps_after * step_after), ", against ", rounded(c.steps_before), " and ",
               as_time(c.steps_before * step_before),
               before.pauses.empty() && summary.pauses.empty() ? "." : ", with the pauses.");
  }
  return c;
}

}  // namespace halay::report
