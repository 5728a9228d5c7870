#include "runtime/collectives/splits.h"

#include <algorithm>

namespace halay {
namespace {

// A word's lowest bit. The rest is the count.
constexpr std::uint64_t kHasSplits = 1;

// With SplitMix64's finalizer, under which no two values collide.
std::uint64_t mix(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

std::uint64_t hash_of(std::uint64_t source, std::uint64_t target, std::uint64_t count) {
  return mix(mix(source << 32 | target) + count);
}

}  // namespace

void vote_splits(std::span<const std::int64_t> sent, std::span<const std::int64_t> expected,
                 Operation& operation) {
  const Group& members = *operation.members;
  const std::int64_t most = std::ranges::max(sent);
  const auto is_most = [most](std::int64_t count) { return count == most; };
  const bool is_even = std::ranges::all_of(sent, is_most) && std::ranges::all_of(expected, is_most);
  operation.votes.resize(members.size());
  operation.votes[members.own] = static_cast<std::uint64_t>(most) << 1 | (is_even ? 0 : kHasSplits);

  Cargo& cargo = operation.cargo;
  const int own = members.ranks[members.own];
  for (int member = 0; member < members.size(); ++member) {
    const int peer = members.ranks[member];
    const auto given = static_cast<std::uint64_t>(sent[member]);
    if (!is_even && given > 0) cargo.splits.push_back({own, peer, given});
    if (expected.empty()) continue;
    const auto wanted = static_cast<std::uint64_t>(expected[member]);
    if (!is_even && wanted > 0) cargo.splits.push_back({peer, own, wanted, /*is_expected=*/true});
    cargo.imbalance += hash_of(own, peer, given) - hash_of(peer, own, wanted);
  }
}

std::vector<std::uint64_t> counts_for(const Operation& operation, int target, bool expected) {
  const Group& members = *operation.members;
  std::vector<std::uint64_t> counts;
  counts.reserve(2 * members.size() + 1);  // For settle_splits().
  for (int source = 0; source < members.size(); ++source) {
    const std::uint64_t word = operation.votes[expected ? target : source];
    counts.push_back((word & kHasSplits) != 0 ? 0 : word >> 1);
  }
  for (const Split& split : operation.cargo.splits) {
    if (split.target == members.ranks[target] && split.is_expected == expected)
      counts[members.position_of(split.source)] = split.count;
  }
  return counts;
}

OwnCounts settle_splits(std::span<const std::int64_t> sent, Operation& operation) {
  const Group& members = *operation.members;
  std::vector<std::uint64_t> words = counts_for(operation, members.own);
  words.insert(words.end(), sent.begin(), sent.end());
  words.resize(2 * members.ranks.size());
  words.push_back(std::ranges::max(std::span(operation.votes).first(members.size())) >> 1);
  operation.votes = std::move(words);
  return {operation.votes};
}

}  // namespace halay
