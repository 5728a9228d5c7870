#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

namespace halay {

/// The members of a process set, as one rank sees them.
struct Group {
  Group(int id, std::vector<int> ranks, int own_rank)
      : id(id), ranks(std::move(ranks)), own(position_of(own_rank)) {}

  int size() const { return static_cast<int>(ranks.size()); }

  /// -1 for a rank that is no member.
  int position_of(int rank) const {
    const auto found = std::ranges::lower_bound(ranks, rank);
    return found != ranks.end() && *found == rank ? static_cast<int>(found - ranks.begin()) : -1;
  }

  const int id;
  const std::vector<int> ranks;       ///< Of the job, in rising order.
  const int own;                      ///< This rank's position.
  std::atomic<bool> removed = false;  ///< Publishes nothing.
};

}  // namespace halay
