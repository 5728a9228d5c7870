#include "timeline/report/summary/summary.h"

#include "support/text.h"
#include "timeline/report/summary/collector.h"

namespace halay::report {
namespace {

void add_notes(Summary& summary) {
  std::vector<std::string>& notes = summary.notes;
  if (summary.reading.end != ReadResult::End::Whole) {
    notes.push_back(concat(
        "The file is ", summary.reading.end == ReadResult::End::Truncated ? "truncated" : "damaged",
        " at byte ", summary.reading.stopped_at,
        ", and this covers what comes before. --mend FILE writes a copy that the viewers open."));
  } else if (summary.endings.contains("error")) {
    notes.emplace_back("The job ended with an error.");
  } else if (summary.endings.contains("")) {
    notes.emplace_back(
        "The timeline has no end: the job is still running or was killed, or the disk was full.");
  }
  if (std::cmp_less(summary.ranks.size(), summary.size)) {
    notes.push_back(
        concat("The file has only ", summary.ranks.size(), " of the ", summary.size, " ranks."));
  }
  if (summary.dropped > 0) {
    notes.push_back(concat("The timeline became full, and lacks the last ",
                           static_cast<std::uint64_t>(std::min(summary.dropped, 1e18)),
                           " events or more."));
  }
  if (summary.basis == Basis::Whole) {
    notes.push_back(
        concat("It has fewer than two steps, so the times are those of the whole trace.",
               notes.empty() && summary.backwards == 0
                   ? " A loop without a DistributedOptimizer can call halay::mark_step()."
                   : ""));
  } else if (summary.basis == Basis::Backwards) {
    notes.emplace_back(
        "No DistributedOptimizer or halay::mark_step() ended a step, so each backward pass counts "
        "as one.");
  }
  if (summary.on_gpus()) {
    notes.emplace_back("The times of the stages are the host's, which runs ahead of its GPU.");
  }
}

}  // namespace

bool Summary::on_gpus() const {
  return std::ranges::any_of(ranks, [](const auto& rank) { return !rank.second.gpu.empty(); });
}

int Summary::hosts() const {
  std::set<std::pair<int, std::string_view>> hosts;
  for (const auto& [number, rank] : ranks) hosts.emplace(rank.machine, rank.host);
  return static_cast<int>(hosts.size());
}

// On GPUs the host does not wait for a batch, so nothing says how much of it the device hid.
std::optional<double> Summary::overlap() const {
  if (size < 2 || on_gpus() || step[Sum::Moving] <= 0) return std::nullopt;
  return step.hidden() / step[Sum::Moving];
}

std::optional<double> Summary::bus_bytes_per_second() const {
  if (step[Sum::BulkBytes] > 0 && step[Sum::BulkTime] > 0)
    return step[Sum::BulkBytes] / step[Sum::BulkTime] * 1e6;
  if (step[Sum::BusBytes] <= 0 || step[Sum::Moving] <= 0) return std::nullopt;
  return step[Sum::BusBytes] / step[Sum::Moving] * 1e6;
}

std::optional<double> Summary::batch_fill() const {
  if (step[Sum::Batches] <= 0 || fusion_threshold < 1) return std::nullopt;
  return std::min(step[Sum::BatchBytes] / step[Sum::Batches] / fusion_threshold, 1.0);
}

Summary summarize(const std::string& path) {
  Collector collector;
  const ReadResult reading =
      read_trace(path, [&](const TraceEvent& event) { collector.take(event); });
  Summary summary = collector.finish();
  summary.path = path;
  summary.reading = reading;
  add_notes(summary);
  return summary;
}

}  // namespace halay::report
