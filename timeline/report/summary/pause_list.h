#pragma once

#include "timeline/report/summary/summary.h"

namespace halay::report {

/// The pauses that find_pauses() sees, with all that the rest of the trace says about them, and
/// less what it cannot support. `summary` needs no figures of steps yet.
std::vector<Pause> list_pauses(const Summary& summary, const Histograms& ranks, CostTable& costs);

}  // namespace halay::report
