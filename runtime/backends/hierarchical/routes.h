#pragma once

#include <vector>

#include "runtime/backends/chunks.h"
#include "runtime/core/tree.h"

namespace halay {

/// A range of a lane that takes one way between the hosts.
struct Share {
  const Lane* lane;
  Range range;
  /// The rank that sums it, or that sends it to the other hosts.
  int owner;
  /// Chooses its carrier on the other hosts. Where hosts are alike, that has the owner's local
  /// rank.
  int rail;
  /// In a reducescatter, the rank that gets the sum. That is mostly its owner.
  int target;
};

/// Cuts a chunk into shares, so that no host's link carries more than it must, and says which rank
/// of a host carries each. All ranks work out the same.
class Routes {
 public:
  /// Of the members, by their positions.
  explicit Routes(Tree tree);

  const Tree& tree() const { return tree_; }

  /// A rank's position among those of its host.
  int local_rank(int rank) const { return local_rank_[rank]; }

  /// Replaces `shares`. None is empty. Not for an Alltoall, whose lanes go straight to their
  /// targets.
  void divide(const Chunk& chunk, std::vector<Share>& shares) const;

  /// The rank of `host` that sends and receives `share` for it.
  int carrier(const Batch& batch, const Share& share, int host) const;

 private:
  int on_rail(int rail, int host) const;
  void add_shares(const Lane& lane, Range range, int owner, std::vector<Share>& shares,
                  int target = -1) const;
  bool is_skewed(const Chunk& chunk) const;
  void divide_allreduce(const Chunk& chunk, std::vector<Share>& shares) const;
  void divide_reducescatter(const Chunk& chunk, std::vector<Share>& shares) const;
  void divide_copies(const Chunk& chunk, std::vector<Share>& shares) const;

  Tree tree_;
  std::vector<int> local_rank_;
  int most_local_ranks_ = 0;
};

}  // namespace halay
