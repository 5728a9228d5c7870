#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/core/wire.h"
#include "runtime/negotiation/roster.h"

namespace halay {

/// Bytes of a small op's input. Ranks count in the job.
struct Payload {
  static constexpr int kToAll = -1;

  int source = 0;
  int target = kToAll;
  std::string bytes{};
};

/// How much one rank of an alltoall sends to another. Ranks count in the job.
struct Split {
  int source = 0;
  int target = 0;
  std::uint64_t count = 0;
  bool is_expected = false;  ///< The target says so, and not the source.

  int author() const { return is_expected ? target : source; }
};

/// What the ranks of an op send each other along with its negotiation. Unlike a vote, each item has
/// a target, and goes down only the branch that leads there.
struct Cargo {
  std::vector<Payload> payloads{};
  std::vector<Split> splits{};
  /// How many ranks have put all of their input into payloads. Those count only if all members did.
  int eager_ranks = 0;
  /// A hash of each split that a rank sends, less one of each that it expects. The sum over all
  /// ranks is 0 if they agree.
  std::uint64_t imbalance = 0;

  bool empty() const { return eager_ranks == 0 && imbalance == 0 && splits.empty(); }

  /// Keeps the lists' room.
  void clear();

  /// Adds the cargo of other ranks, and clears that.
  void take(Cargo& other);

  /// Which of its items a neighbour in the tree needs.
  struct Route {
    const Roster& roster;
    int branch;  ///< Roster::kOutside for the parent.
    bool with_payloads = true;
    bool with_all_splits = true;
  };

  /// The sums, and the items that `route` needs and does not have already.
  void write(Writer& out, const Route& route) const;
  void read(Reader& in);
};

}  // namespace halay
