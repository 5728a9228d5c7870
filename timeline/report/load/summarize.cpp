#include "timeline/report/load/summarize.h"

#include <optional>
#include <utility>

#include "timeline/report/load/collector.h"
#include "timeline/report/load/round_splitter.h"
#include "timeline/report/summary/notes.h"

namespace halay::report {

Summary summarize(const std::string& path) {
  Collector collector;
  std::optional<RoundSplitter> rounds;
  bool is_first = true;
  const ReadResult reading = read_trace(path, [&](const TraceEvent& event) {
    if (std::exchange(is_first, false) && RoundSplitter::is_start(event)) rounds.emplace();
    if (rounds) {
      rounds->take(event);
    } else {
      collector.take(event);
    }
  });
  Summary summary = rounds ? rounds->finish() : collector.finish();
  summary.path = path;
  summary.reading = reading;
  summary.notes = list_notes(summary);
  return summary;
}

}  // namespace halay::report
