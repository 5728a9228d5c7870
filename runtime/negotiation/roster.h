#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>

#include "runtime/core/tree.h"
#include "runtime/negotiation/departures.h"

namespace halay {

/// Whom one rank of the tree has to hear from before it passes an op on. Process sets, join and
/// leaving change only this.
///
/// Its branches are the subtrees of the rank's children, and then the rank itself. A mask has one
/// bit for each.
class Roster {
 public:
  using Mask = std::uint32_t;
  static constexpr int kMaxChildren = 2 * Tree::kMaxFanout;
  static constexpr int kOutside = 31;  ///< A bit that no mask has.

  struct Set {
    std::vector<int> ranks;                      ///< In rising order.
    Mask involved = 0;                           ///< The branches that have a member,
    Mask awaited = 0;                            ///< and those that have one which has not joined.
    std::array<int, kMaxChildren + 1> active{};  ///< How many such members each has.
    Departures reported{}, announced{};
  };

  /// With the global set.
  Roster(const Tree& tree, int rank);
  Roster(const Roster&) = delete;
  Roster(Roster&&) = default;

  /// The rank's own branch.
  int self() const { return self_; }

  /// kOutside for a rank that is not this one or below it.
  int branch_of(int rank) const { return branch_of_[rank]; }

  void add(int id, std::vector<int> ranks);
  void remove(int id) { sets_.erase(id); }

  /// Null if there is no such set. A set stays where it is until it is removed.
  Set* find(int id);

  /// Calls `visit` with each set that `rank` is a member of.
  template <typename Visit>
  void for_sets_of(int rank, Visit visit) {
    for (auto& [id, set] : sets_) {
      if (std::ranges::binary_search(set.ranks, rank)) visit(set);
    }
  }

  /// The members of `set` in these branches, less `absent`, which is in rising order.
  std::vector<int> ranks_in(const Set& set, Mask branches, std::span<const int> absent = {}) const;

  /// Whether ops that do not need this rank go through it.
  bool relays() const;

  /// `rank`, which is in some branch, is not awaited until end_join().
  void note_join(int rank);
  void end_join();

 private:
  void await_all(Set& set) const;

  int self_;
  std::vector<std::uint8_t> branch_of_;
  std::map<int, Set> sets_;
};

}  // namespace halay
