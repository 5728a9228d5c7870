#pragma once

#include "timeline/report/summary/summary.h"

namespace halay::report {

/// What the file lacks, and what the figures leave out.
std::vector<std::string> list_notes(const Summary& summary);

/// "step 17", or "steps 11, 21, 31 and 5 more".
std::string name_steps(const std::vector<double>& first, double count);

}  // namespace halay::report
