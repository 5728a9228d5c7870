#include "runtime/negotiation/cargo.h"

#include <algorithm>
#include <iterator>

namespace halay {

void Cargo::clear() {
  payloads.clear();
  splits.clear();
  eager_ranks = 0;
  imbalance = 0;
}

void Cargo::take(Cargo& other) {
  std::ranges::move(other.payloads, std::back_inserter(payloads));
  splits.insert(splits.end(), other.splits.begin(), other.splits.end());
  eager_ranks += other.eager_ranks;
  imbalance += other.imbalance;
  other.clear();
}

void Cargo::write(Writer& out, const Route& route) const {
  const auto lies_there = [&](int rank) { return route.roster.branch_of(rank) == route.branch; };
  const auto needs_payload = [&](const Payload& payload) {
    return route.with_payloads && !lies_there(payload.source) &&
           (payload.target == Payload::kToAll || lies_there(payload.target));
  };
  const auto needs_split = [&](const Split& split) {
    return !lies_there(split.author()) &&
           (route.with_all_splits || (!split.is_expected && lies_there(split.target)));
  };
  out.put(eager_ranks, imbalance, std::ranges::count_if(payloads, needs_payload));
  for (const Payload& payload : payloads) {
    if (needs_payload(payload)) out.put(payload.source, payload.target + 1, payload.bytes);
  }
  out.put(std::ranges::count_if(splits, needs_split));
  for (const Split& split : splits) {
    if (needs_split(split)) out.put(split.source, split.target, split.count, split.is_expected);
  }
}

void Cargo::read(Reader& in) {
  in.fill(eager_ranks, imbalance);
  for (auto left = in.get<std::size_t>(); left > 0; --left) {
    Payload& payload = payloads.emplace_back();
    in.fill(payload.source, payload.target, payload.bytes);
    --payload.target;
  }
  for (auto left = in.get<std::size_t>(); left > 0; --left) {
    Split& split = splits.emplace_back();
    in.fill(split.source, split.target, split.count, split.is_expected);
  }
}

}  // namespace halay
