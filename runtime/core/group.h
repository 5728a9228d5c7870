#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <numeric>
#include <vector>

namespace halay {

/// A process set as one rank sees it: a list of ranks, and a range of tags for their messages.
struct Group {
  Group(int id, std::vector<int> ranks, int own_rank, int tag_range = 0)
      : id(id), ranks(std::move(ranks)), own(position_of(own_rank)), tag_range(tag_range) {}

  /// All ranks of a job.
  static std::shared_ptr<Group> world(int rank, int size) {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return std::make_shared<Group>(0, std::move(ranks), rank);
  }

  int size() const { return static_cast<int>(ranks.size()); }

  /// -1 for a rank that is no member.
  int position_of(int rank) const {
    const auto found = std::ranges::lower_bound(ranks, rank);
    return found != ranks.end() && *found == rank ? static_cast<int>(found - ranks.begin()) : -1;
  }

  const int id;
  const std::vector<int> ranks;       ///< Of the job, in rising order.
  const int own;                      ///< This rank's position.
  const int tag_range;                ///< No other group has this one at the same time.
  std::atomic<bool> removed = false;  ///< Publishes nothing.
};

}  // namespace halay
