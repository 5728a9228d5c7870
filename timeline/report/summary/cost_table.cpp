#include "timeline/report/summary/cost_table.h"

namespace halay::report {
namespace {

constexpr std::size_t kMostNames = 100'000, kMostKeyBytes = std::size_t{16} << 20;
constexpr std::size_t kMostPending = 500'000, kMostCells = 300'000;

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  count += other.count;
  bytes += other.bytes;
  time += other.time;
  waiting += other.waiting;
  small += other.small;
  return *this;
}

CostTable::Cells& CostTable::find(Kind kind, std::string_view name) {
  key_.assign(1, static_cast<char>(kind)).append(name);
  if (const auto known = by_key_.find(key_); known != by_key_.end()) return known->second;
  if (kind != Kind::Rank && (by_key_.size() >= kMostNames || key_bytes_ >= kMostKeyBytes)) {
    key_.replace(1, std::string::npos, "(further names)");
  } else {
    key_bytes_ += key_.size();
  }
  return by_key_[key_];
}

void CostTable::add(int rank, Kind kind, std::string_view name, const Cost& cost) {
  Pending& pending = pending_[rank];
  const auto [entry, is_new] = pending.costs.try_emplace(&find(kind, name));
  entry->second += cost;
  if (is_new && ++pending_count_ > kMostPending) settle(rank, pending.last, pending.last_bin);
}

// Beyond the limit, a name's cost goes to the nearest bin that it has.
Cost& CostTable::cell_of(Cells& cells, Basis basis, int bin) {
  const auto nearest = std::ranges::min_element(cells, {}, [&](const Cell& cell) {
    return cell.basis == basis ? std::abs(cell.bin - bin) : kBins;
  });
  if (nearest != cells.end() && nearest->basis == basis &&
      (nearest->bin == bin || cell_count_ >= kMostCells)) {
    return nearest->cost;
  }
  ++cell_count_;
  cells.push_back({basis, bin, {}});
  return cells.back().cost;
}

void CostTable::settle(int rank, Basis basis, int bin) {
  Pending& pending = pending_[rank];
  for (const auto& [cells, cost] : pending.costs) cell_of(*cells, basis, bin) += cost;
  pending_count_ -= pending.costs.size();
  pending = {.costs = decltype(pending.costs)(), .last = basis, .last_bin = bin};
}

std::vector<CostTable::Line> CostTable::lines(Kind kind, Basis basis, const Bins& bins) {
  for (const auto& [rank, pending] : pending_) settle(rank, Basis::Whole);
  std::vector<Line> lines;
  for (const auto& [key, cells] : by_key_) {
    if (key.front() != static_cast<char>(kind)) continue;
    Cost cost;
    for (const Cell& cell : cells) {
      if (basis == Basis::Whole || (cell.basis == basis && bins[cell.bin])) cost += cell.cost;
    }
    if (cost.count + cost.waiting + cost.small > 0) lines.push_back({key.substr(1), cost});
  }
  return lines;
}

}  // namespace halay::report
