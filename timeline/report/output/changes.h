#pragma once

// What the text and the page both say about an elastic job.

#include <string>
#include <vector>

#include "timeline/report/summary/elastic_summary.h"

namespace halay::report {

struct TimePart {
  const char* key;  ///< In JSON, before "_ms".
  const char* label;
  double time;
};

/// Useful steps come first.
std::vector<TimePart> list_time_parts(const TimeShares& time);

/// "Elastic job: 3 rounds of 2 to 3 ranks".
std::string describe_rounds(const ElasticSummary& job);

/// A sentence or two for each of the first `most` changes, and then how many more there are.
std::vector<std::string> describe_changes(const ElasticSummary& job, std::size_t most);

}  // namespace halay::report
