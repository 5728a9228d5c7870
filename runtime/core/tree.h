#pragma once

#include <string>
#include <vector>

namespace halay {

/// The ranks as a tree with rank 0 at its root. The ranks of a host hang under its lowest rank, and
/// those leaders form a tree of their own, so a rank has at most 2 * fanout children.
class Tree {
 public:
  static constexpr int kMaxFanout = 8;

  /// `host_of` numbers each rank's host from 0, in the order in which hosts first appear.
  Tree(std::vector<int> host_of, std::vector<std::string> host_names, int fanout = kMaxFanout);

  int size() const { return static_cast<int>(host_of_.size()); }
  int host_count() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& ranks_of(int host) const { return hosts_[host]; }

  /// -1 for the root.
  int parent(int rank) const { return parent_[rank]; }
  const std::vector<int>& children(int rank) const { return children_[rank]; }

  /// `rank` and everything under it.
  std::vector<int> subtree(int rank) const;

  /// The tree of only these ranks, numbered by their positions.
  Tree among(const std::vector<int>& ranks) const;

  /// What messages call these ranks. It differs in a tree that among() has made.
  std::vector<int> in_job(std::vector<int> ranks) const;
  bool is_part() const { return !in_job_.empty(); }
  int in_job(int rank) const { return in_job_.empty() ? rank : in_job_[rank]; }

  /// "rank 3 (node7)", or "ranks 2-3 (node7)". Ranks on many hosts get the first few hosts.
  std::string describe(const std::vector<int>& ranks) const;

 private:
  void link(const std::vector<int>& ranks, int fanout);

  std::vector<int> host_of_;
  std::vector<std::string> host_names_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> in_job_;
  std::vector<int> parent_;
  std::vector<std::vector<int>> children_;
};

}  // namespace halay
