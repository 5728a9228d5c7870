#include "timeline/report/summary/cost_table.h"

namespace halay::report {
namespace {

constexpr std::size_t kMostNames = 100'000, kMostKeyBytes = std::size_t{16} << 20;
constexpr std::size_t kMostPending = 500'000;

}  // namespace

Cost& Cost::operator+=(const Cost& other) {
  count += other.count;
  bytes += other.bytes;
  time += other.time;
  waiting += other.waiting;
  small += other.small;
  return *this;
}

CostTable::CostByBasis& CostTable::find(Kind kind, std::string_view name) {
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
  if (is_new && ++pending_count_ > kMostPending) settle(rank, pending.last);
}

void CostTable::settle(int rank, Basis basis) {
  Pending& pending = pending_[rank];
  for (const auto& [by_basis, cost] : pending.costs) (*by_basis)[static_cast<int>(basis)] += cost;
  pending_count_ -= pending.costs.size();
  pending = {.costs = decltype(pending.costs)(), .last = basis};
}

std::vector<CostTable::Line> CostTable::lines(Kind kind, Basis basis) {
  for (const auto& [rank, pending] : pending_) settle(rank, Basis::Whole);
  std::vector<Line> lines;
  for (const auto& [key, by_basis] : by_key_) {
    if (key.front() != static_cast<char>(kind)) continue;
    Cost cost = by_basis[static_cast<int>(basis)];
    if (basis == Basis::Whole) (cost += by_basis[1]) += by_basis[2];
    if (cost.count + cost.waiting + cost.small > 0) lines.push_back({key.substr(1), cost});
  }
  return lines;
}

}  // namespace halay::report
