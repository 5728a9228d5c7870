#include "timeline/report/summary/pause_list.h"

namespace halay::report {
namespace {

constexpr double kShortestPause = 10'000;
// The host of a GPU runs ahead, and catches up in any step that reads a result.
constexpr double kShortestPauseOnGpus = 500'000;
constexpr double kMostWarmUpSteps = 4;  // After the first.

// The one that has grown most, if that explains half of the pause.
std::string span_of(const Pause& pause, const Bins& usual, Basis basis, const Histograms& ranks,
                    CostTable& costs) {
  double paused = 0, others = 0;  // Steps of all ranks.
  for (const auto& [rank, steps] : ranks) {
    paused += steps->in(pause.bins).count;
    others += steps->in(usual).count;
  }
  std::map<std::string, double> growth;
  for (const auto& [name, cost] : costs.lines(CostTable::Kind::Span, basis, pause.bins))
    growth[name] = cost.time;
  for (const auto& [name, cost] : costs.lines(CostTable::Kind::Span, basis, usual))
    growth[name] -= cost.time * paused / std::max(others, 1.0);
  const auto most = std::ranges::max_element(growth, {}, [](auto& span) { return span.second; });
  const double on_all = pause.total() * std::max(static_cast<double>(pause.ranks.size()), 1.0);
  return most != growth.end() && most->second >= on_all / 2 ? most->first : "";
}

// Compilers and allocators may need more than one step. Where backward passes count as steps, the
// optimizer's first update lies at the start of the second.
bool is_warm_up(const Summary& summary, const Pause& pause) {
  const bool is_on_all = pause.ranks.empty() || pause.ranks.size() == summary.ranks.size();
  const bool is_in_model =
      pause.place != Pause::Place::BetweenSteps || summary.basis != Basis::Steps;
  return summary.from_init && is_on_all && is_in_model && pause.span.empty() &&
         pause.count <= kMostWarmUpSteps && pause.steps.back() == pause.count + 1;
}

// Where backward passes count as steps, a loop that accumulates gradients has the optimizer's
// update in a few of them: as many as reduce the gradients.
bool is_update(const Summary& summary, const Pause& pause, const Histograms& ranks) {
  if (summary.basis != Basis::Backwards || pause.count < 3) return false;
  const double reducing = ranks.begin()->second->in(~Bins()).sums[Sum::StepsReducing];
  return reducing > 0 && pause.count >= reducing / 2 && pause.ranks.size() == ranks.size();
}

}  // namespace

std::vector<Pause> list_pauses(const Summary& summary, const Histograms& ranks, CostTable& costs) {
  // Two steps whose border has been filtered out would look like a pause.
  if (summary.basis == Basis::Whole || summary.filtered.steps ||
      (summary.basis == Basis::Backwards && summary.filtered.stages)) {
    return {};
  }
  std::vector<Pause> pauses =
      find_pauses(ranks, summary.on_gpus() ? kShortestPauseOnGpus : kShortestPause);
  std::erase_if(pauses, [&](const Pause& pause) { return is_update(summary, pause, ranks); });
  const Bins usual = summary.usual_bins(pauses);
  // Then a rank that has waited looks like one that has paused.
  const bool may_hide_waits = summary.size > 1 && (!summary.has_all_waits || summary.c10d_ops > 0 ||
                                                   !summary.has_gradients);
  for (Pause& pause : pauses) {
    pause.span = span_of(pause, usual, summary.basis, ranks, costs);
    if (summary.backwards == 0 || summary.filtered.stages) pause.place = Pause::Place::Unknown;
    if (may_hide_waits && pause.ranks.size() == ranks.size()) pause.ranks.clear();
    pause.is_warm_up = is_warm_up(summary, pause);
  }
  return pauses;
}

}  // namespace halay::report
