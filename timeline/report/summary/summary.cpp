#include "timeline/report/summary/summary.h"

#include "support/text.h"

namespace halay::report {

Bins Summary::usual_bins(const std::vector<Pause>& left_out) const {
  return bins_without(left_out).set(kWarmUpBin, ends_in_low_rank_warm_up);
}

bool Summary::has_failed() const {
  return endings.contains("error") ||
         std::ranges::any_of(ranks, [](const auto& rank) { return rank.second.exit_status != 0; });
}

bool Summary::is_clean() const {
  return reading.end == ReadResult::End::Whole && !has_failed() && !endings.contains("") &&
         !lacks_ranks() && dropped == 0 && !filtered.any();
}

// Ranks that train without Halay's help may well meet in another library.
bool Summary::sees_all_waits() const {
  if (size < 2) return true;
  const bool uses_halay =
      has_gradients || uses.process_group || (backwards == 0 && step[Sum::Blocked] > 0);
  return has_all_waits && !lacks_ranks() && step[Sum::C10dOps] == 0 &&
         (uses_halay || step[Sum::Synchronize] > 0);
}

std::vector<std::string> Summary::filtered_kinds() const {
  std::vector<std::string> kinds;
  if (filtered.steps || filtered.stages) kinds.emplace_back("stages");
  if (filtered.waits) kinds.emplace_back("waits");
  if (filtered.tensors) kinds.emplace_back("tensors");
  if (filtered.batches) kinds.emplace_back("batches");
  return kinds;
}

bool Summary::speaks_torch() const {
  return uses.process_group && language == Language::Python && !has_distributed_optimizer;
}

std::string Summary::spell_span() const {
  return speaks_torch() ? "torch.profiler.record_function" : spell("Span");
}

std::string Summary::in_language(std::string_view cpp, std::string_view python) const {
  if (language == Language::Python) return std::string(python);
  if (language == Language::Cpp || !sees_autograd) return std::string(cpp);
  return concat(cpp, " (in Python: ", python, ')');
}

std::string Summary::spell(std::string_view name) const {
  return in_language(halay::spell(Language::Cpp, name), halay::spell(Language::Python, name));
}

bool Summary::uses_exchange(OptimizerFacts::Exchange exchange) const {
  return std::ranges::any_of(optimizer_facts,
                             [&](const auto& each) { return each.second.exchange == exchange; });
}

bool Summary::sends_16_bits() const {
  double bytes = 0, elements = 0;
  for (const auto& [suffix, optimizer] : optimizer_facts) {
    bytes += optimizer.wire_bytes;
    for (const auto& shape : optimizer.shapes) elements += shape.count * shape.elements();
  }
  return bytes > 0 && bytes <= 2 * elements;
}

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
  if (!sees_all_waits() || filtered.batches) return std::nullopt;
  return step.hidden() / step[Sum::Moving];
}

std::optional<double> Summary::bus_bytes_per_second() const {
  if (step[Sum::BulkBytes] > 0 && step[Sum::BulkTime] > 0)
    return step[Sum::BulkBytes] / step[Sum::BulkTime] * 1e6;
  if (step[Sum::BusBytes] <= 0 || step[Sum::Moving] <= 0) return std::nullopt;
  return step[Sum::BusBytes] / step[Sum::Moving] * 1e6;
}

std::optional<double> Summary::link_bytes_per_second() const {
  if (step[Sum::LinkBytes] <= 0 || step[Sum::LinkTime] <= 0 || lacks_ranks()) return std::nullopt;
  return step[Sum::LinkBytes] * size / hosts() / step[Sum::LinkTime] * 1e6;
}

std::optional<Link> Summary::slowest_link() const {
  std::optional<Link> slowest;
  for (const auto& [number, rank] : ranks) {
    if (!rank.link || rank.link->bytes_per_second <= 0) continue;
    if (!slowest || rank.link->bytes_per_second < slowest->bytes_per_second) slowest = rank.link;
  }
  return slowest;
}

std::optional<double> Summary::batch_fill() const {
  if (step[Sum::Batches] <= 0 || fusion_threshold < 1) return std::nullopt;
  return std::min(step[Sum::BatchBytes] / step[Sum::Batches] / fusion_threshold, 1.0);
}

}  // namespace halay::report
