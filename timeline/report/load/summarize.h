#pragma once

#include <string>

#include "timeline/report/summary/summary.h"

namespace halay::report {

/// Reads a file in bounded memory. Throws BadFile, but not for one that is truncated or damaged
/// after its first events.
Summary summarize(const std::string& path);

}  // namespace halay::report
