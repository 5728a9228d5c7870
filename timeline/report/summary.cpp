#include "timeline/report/summary.h"

#include <set>

#include "runtime/common/text.h"
#include "timeline/report/collector.h"

namespace halay::report {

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
  if (step[Sum::BusBytes] <= 0 || step[Sum::Moving] <= 0) return std::nullopt;
  return step[Sum::BusBytes] / step[Sum::Moving] * 1e6;
}

std::optional<double> Summary::batch_fill() const {
  if (step[Sum::Batches] <= 0 || fusion_threshold < 1) return std::nullopt;
  return std::min(step[Sum::BatchBytes] / step[Sum::Batches] / fusion_threshold, 1.0);
}

Summary summarize(const std::string& path) {
  Collector collector;
  Summary file;
  file.path = path;
  file.reading = read_trace(path, [&](const TraceEvent& event) { collector.take(event); });
  if (file.reading.events > 0) return collector.finish(std::move(file));
  switch (file.reading.end) {
    case Reading::End::Truncated: throw BadFile("it is truncated before its first event ends");
    case Reading::End::Damaged:
      throw BadFile(
          concat("it is no trace: it stops being JSON at byte ", file.reading.stopped_at));
    default: throw BadFile("it has no events");
  }
}

}  // namespace halay::report
