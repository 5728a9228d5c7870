#include "timeline/report/ledger.h"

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

Ledger::Eras& Ledger::find(Kind kind, std::string_view name) {
  key_.assign(1, static_cast<char>(kind)).append(name);
  if (const auto known = by_key_.find(key_); known != by_key_.end()) return known->second;
  if (kind != Kind::Rank && (by_key_.size() >= kMostNames || key_bytes_ >= kMostKeyBytes)) {
    key_.replace(1, std::string::npos, "(further names)");
  } else {
    key_bytes_ += key_.size();
  }
  return by_key_[key_];
}

void Ledger::add(int rank, Kind kind, std::string_view name, const Cost& cost) {
  Pending& pending = pending_[rank];
  const auto [entry, is_new] = pending.costs.try_emplace(&find(kind, name));
  entry->second += cost;
  if (is_new && ++pending_count_ > kMostPending) settle(rank, pending.last);
}

void Ledger::settle(int rank, Basis basis) {
  Pending& pending = pending_[rank];
  for (const auto& [eras, cost] : pending.costs) (*eras)[static_cast<int>(basis)] += cost;
  pending_count_ -= pending.costs.size();
  pending = {.costs = decltype(pending.costs)(), .last = basis};
}

std::vector<Ledger::Line> Ledger::lines(Kind kind, Basis basis) {
  for (const auto& [rank, pending] : pending_) settle(rank, Basis::Whole);
  std::vector<Line> lines;
  for (const auto& [key, eras] : by_key_) {
    if (key.front() != static_cast<char>(kind)) continue;
    Cost cost = eras[static_cast<int>(basis)];
    if (basis == Basis::Whole) (cost += eras[1]) += eras[2];
    if (cost.count + cost.waiting + cost.small > 0) lines.push_back({key.substr(1), cost});
  }
  return lines;
}

}  // namespace halay::report
