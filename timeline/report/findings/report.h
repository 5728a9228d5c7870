#pragma once

#include "timeline/report/findings/forecast.h"
#include "timeline/report/summary/summary.h"

namespace halay::report {

struct Finding {
  std::string id;  ///< For programs.
  std::string title;
  std::string evidence;
  std::string fix;
};

/// A trace against another, which has no more ranks.
struct Comparison {
  enum class Work { Epoch, Run, Step };

  Summary baseline;
  Work work = Work::Step;                    ///< What the two are taken to have in common.
  double steps_before = 1, steps_after = 1;  ///< That it took.
  double speed_up = 0;
  double efficiency = 0;
  double step_efficiency = 0;  ///< A step's speed, over that in the baseline.
  std::string explanation;
};

struct Report {
  Summary summary;
  std::optional<Comparison> comparison;
  std::optional<int> straggler;
  std::vector<Finding> findings;
  Forecast forecast;
};

/// Throws BadFile unless both have steps.
Comparison compare(Summary baseline, const Summary& summary);

Report make_report(Summary summary, std::optional<Comparison> comparison);

std::string to_text(const Report& report);
std::string to_json(const Report& report);
std::string to_html(const Report& report);

}  // namespace halay::report
