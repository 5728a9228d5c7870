#pragma once

// How the members of an alltoall learn what they get from each other, at a cost that grows with
// their number and not with its square.
//
// Each member votes into a word of its own the most that it sends to any other, and whether all of
// its counts are that. If they are not, each count but 0 travels to its target as a Split.

#include "runtime/collectives/operation.h"

namespace halay {

/// Votes `sent`, which has a count for each member. So has `expected`, unless it is empty.
void vote_splits(std::span<const std::int64_t> sent, std::span<const std::int64_t> expected,
                 Operation& operation);

/// After the decision: what each member sends to `target`, or with `expected`, what `target`
/// expects of each. This rank knows that only for what it is sent itself, unless the op has absent
/// members or an imbalance.
std::vector<std::uint64_t> counts_for(const Operation& operation, int target,
                                      bool expected = false);

/// What settling leaves in the votes: what this rank receives from each member, what it sends to
/// each, and then the most that any member sends to another.
struct OwnCounts {
  std::span<const std::uint64_t> words;

  std::span<const std::uint64_t> received() const { return words.first(words.size() / 2); }
  std::span<const std::uint64_t> sent() const {
    return words.subspan(words.size() / 2, words.size() / 2);
  }
  std::uint64_t most() const { return words.back(); }
};

/// `sent` is empty for a stand-in.
OwnCounts settle_splits(std::span<const std::int64_t> sent, Operation& operation);

}  // namespace halay
