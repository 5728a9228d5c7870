#include "timeline/report/output/changes.h"

#include <algorithm>

#include "support/text.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

// "worker 2" or "workers 0-1, 3".
std::string format_workers(const std::vector<int>& workers) {
  return "worker" + format_ranks(workers).substr(std::string_view("rank").size());
}

std::string describe_change(const Change& change) {
  std::string text = concat("At ", as_time(change.time), ", ", change.size_before, " -> ",
                            counted(change.size, "rank"), " in round ", change.round, ": ");
  if (!change.left.empty()) text += format_workers(change.left) + " left, ";
  if (!change.came.empty()) text += format_workers(change.came) + " came, ";
  text += as_time(change.lost) + " lost";
  if (change.steps_rolled_back > 0)
    text += concat(", ", counted(change.steps_rolled_back, "step"), " rolled back");
  if (!change.cause.empty()) text += " (" + as_plain_line(change.cause) + ')';
  return text + '.';
}

}  // namespace

std::vector<TimePart> list_time_parts(const TimeShares& time) {
  return {{"useful", "useful steps", time.useful},
          {"committing", "commits", time.committing},
          {"rolled_back", "rolled back", time.rolled_back},
          {"recovering", "recovering", time.recovering},
          {"waiting", "waiting for a round", time.waiting},
          {"syncing", "syncing the state", time.syncing}};
}

std::string describe_rounds(const ElasticSummary& job) {
  return concat("Elastic job: ", counted(job.rounds, "round"), " of ",
                job.least_size < job.most_size ? concat(job.least_size, " to ") : "",
                counted(job.most_size, "rank"));
}

std::vector<std::string> describe_changes(const ElasticSummary& job, std::size_t most) {
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < std::min(job.changes.size(), most); ++i)
    lines.push_back(describe_change(job.changes[i]));
  if (const double more = job.change_count - static_cast<double>(lines.size()); more > 0)
    lines.push_back(concat("And ", fixed(more, 0), " more; see --json."));
  return lines;
}

}  // namespace halay::report
