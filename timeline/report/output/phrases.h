#pragma once

// What the text and the page both say.

#include "timeline/report/findings/report.h"

namespace halay::report {

/// What stands in place of the findings if there are none.
std::string describe_no_findings(const Summary& summary);

/// A part of a step: its time, or "unknown" where the trace may lack waits.
std::string describe_part(const Summary& summary, const Sums& step, double (Sums::*part)() const);

/// The same for the time waited on a tensor.
std::string describe_waiting(const Summary& summary, const Cost& tensor);

/// The baseline, if there is one, comes first.
std::vector<const Summary*> traces_of(const Report& report);

/// "-" for an op without data.
std::string describe_size(const Cost& tensor);

/// "2 ranks on 1 host, 100 steps".
std::string describe_job(const Summary& summary);

/// What to put after a tensor's name that needs a word, or nothing.
std::string note_on(const OpName& op);

struct Figure {
  std::string label;
  std::string text;
};

/// Overlap, bus bandwidth, the link between hosts, batches, and the waits for a core.
std::vector<Figure> list_figures(const Summary& summary);

/// "forward 1 ms, backward 2 ms, ...", or nothing if the trace has no backward.
std::string describe_stages(const Summary& summary);

/// "Scaling efficiency 91%: ...".
std::string describe_scaling(const Summary& summary, const Comparison& comparison);

}  // namespace halay::report
