#pragma once

#include <cstdint>
#include <vector>

#include "runtime/negotiation/cargo.h"

namespace halay {

/// When a rank submitted an op, on the timeline's clock. Without a timeline, `rank` is -1.
struct Arrival {
  int rank = -1;
  std::int64_t time = -1;
};

/// What only some ops carry through the tree: up as it is gathered, and down as it was decided.
struct Notes {
  std::vector<int> absent;  ///< In rising order.
  Arrival latest;
  Cargo cargo;

  bool empty() const { return absent.empty() && latest.rank < 0 && cargo.empty(); }

  void clear() {
    forget_sums();
    cargo.clear();
  }

  /// Leaves only the cargo's items. A decision brings all else back, as it stands for all ranks.
  void forget_sums() {
    absent.clear();
    latest = {};
    cargo.eager_ranks = 0;
    cargo.imbalance = 0;
  }

  void add_absent(const std::vector<int>& ranks);

  /// Adds the notes of other ranks, and clears those.
  void take(Notes& other);

  void write(Writer& out, const Cargo::Route& route) const;
  void read(Reader& in);
};

}  // namespace halay
