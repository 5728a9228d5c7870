#include "timeline/report/findings/finders.h"

namespace halay::report {

Report make_report(Summary summary, std::optional<Comparison> comparison) {
  Report report{std::move(summary), std::move(comparison), {}, {}};
  const Summary& s = report.summary;
  const auto add = [&](const MaybeFinding& found) {
    if (found) report.findings.push_back(*found);
    return found.has_value();
  };
  // Failures and wrong training first, and causes before their effects.
  add(find_failure(s, /*is_baseline=*/false));
  if (report.comparison) add(find_failure(report.comparison->baseline, /*is_baseline=*/true));
  add(find_stopped_early(s));
  add(find_no_gradients(s));
  add(find_unsharded(report));
  add(find_shared_gpu(s));
  ShortOfCores short_of_cores;
  add(find_busy_cores(s, short_of_cores));
  add(find_too_many_threads(s, short_of_cores));
  add(find_core_waits(s, short_of_cores));
  add(find_pinned(s));
  add(find_few_threads(s));
  // Without steps, the figures cannot leave a pause out.
  if (add(find_pause(s)) && s.basis == Basis::Whole) return report;
  add(find_straggler(s, short_of_cores, report.straggler));
  add(find_outside(s));
  add(find_slow_link(s, short_of_cores));
  add(find_bound_by_communication(report, short_of_cores));
  if (!report.straggler) add(find_small_collective(s, short_of_cores));
  return report;
}

}  // namespace halay::report
