#pragma once

// One function for each finding. docs/report.md lists the thresholds.

#include "timeline/report/findings/report.h"

namespace halay::report {

using MaybeFinding = std::optional<Finding>;

inline constexpr double kLeastRepeats = 3;

/// `is_baseline` makes the title name the file.
MaybeFinding find_failure(const Summary& summary, bool is_baseline);
MaybeFinding find_stopped_early(const Summary& summary);

MaybeFinding find_no_gradients(const Summary& summary);
MaybeFinding find_unsharded(const Report& report);

/// The ranks that a finding has shown to lack cores. What they lose there is not communication.
using ShortOfCores = std::set<int>;
double time_without_cores(const Summary& summary, const ShortOfCores& ranks);

MaybeFinding find_shared_gpu(const Summary& summary);
MaybeFinding find_busy_cores(const Summary& summary, ShortOfCores& short_of_cores);
MaybeFinding find_too_many_threads(const Summary& summary, ShortOfCores& short_of_cores);
/// For waits that neither of those two explains.
MaybeFinding find_core_waits(const Summary& summary, ShortOfCores& short_of_cores);
MaybeFinding find_pinned(const Summary& summary);
MaybeFinding find_few_threads(const Summary& summary);

MaybeFinding find_pause(const Summary& summary);

MaybeFinding find_straggler(const Summary& summary, const ShortOfCores& short_of_cores,
                            std::optional<int>& straggler);
MaybeFinding find_outside(const Summary& summary);
MaybeFinding find_slow_link(const Summary& summary, const ShortOfCores& short_of_cores);
MaybeFinding find_bound_by_communication(const Report& report, const ShortOfCores& short_of_cores);
MaybeFinding find_small_collective(const Summary& summary, const ShortOfCores& short_of_cores);

MaybeFinding find_compressible_gradients(const Report& report, const ShortOfCores& short_of_cores);
MaybeFinding find_repeated_update(const Report& report, const ShortOfCores& short_of_cores);

}  // namespace halay::report
