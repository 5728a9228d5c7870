#include <algorithm>
#include <utility>

#include "support/text.h"
#include "timeline/report/findings/finders.h"

namespace halay::report {
namespace {

Report judge(Summary summary, std::optional<Comparison> comparison) {
  Report report{std::move(summary), std::move(comparison), {}, {}, {}};
  const Summary& s = report.summary;
  report.forecast = make_forecast(s);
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
  const bool is_much_outside = add(find_outside(s));
  add(find_slow_link(s, short_of_cores));
  add(find_bound_by_communication(report, short_of_cores));
  if (!report.straggler) add(find_small_collective(s, short_of_cores));
  // A loader that works ahead may set the pace, and would then take back any gain.
  if (is_much_outside) return report;
  add(find_compressible_gradients(report, short_of_cores));
  add(find_repeated_update(report, short_of_cores));
  return report;
}

// A rank means nothing outside its round.
void name_round(Finding& finding, const Summary& round, std::optional<int> straggler) {
  std::string place = concat("in round ", round.round);
  if (finding.id == "straggler" && straggler && std::cmp_less(*straggler, round.workers.size()))
    place += concat(", where that rank is worker ", round.workers[*straggler]);
  finding.title += " (" + place + ')';
}

}  // namespace

Report make_report(Summary summary, std::optional<Comparison> comparison) {
  std::vector<Summary> other_rounds = std::exchange(summary.other_long_rounds, {});
  Report report = judge(std::move(summary), std::move(comparison));
  if (!report.summary.elastic || report.summary.elastic->rounds < 2) return report;
  for (Finding& finding : report.findings) {
    if (finding.id != "failed" && finding.id != "unfinished")
      name_round(finding, report.summary, report.straggler);
  }
  for (Summary& round : other_rounds) {
    Report other = judge(std::move(round), std::nullopt);
    for (Finding& finding : other.findings) {
      if (std::ranges::count(report.findings, finding.id, &Finding::id) > 0) continue;
      name_round(finding, other.summary, other.straggler);
      report.findings.push_back(std::move(finding));
    }
  }
  return report;
}

}  // namespace halay::report
