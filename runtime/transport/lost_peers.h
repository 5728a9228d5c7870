#pragma once

#include <halay/error.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "support/clock.h"

namespace halay {

/// Which peers a transport has lost, and the errors that say so. Not thread-safe.
class LostPeers {
 public:
  /// `hosts` has the name of each rank's host.
  explicit LostPeers(std::vector<std::string> hosts);

  /// `what` follows the rank's name in errors. Only a rank's first loss counts.
  void note(int rank, std::string what);

  /// For Transport::abort(): every rank, this one too, is out of reach from now on.
  void note_abort();

  bool contains(int rank) const { return losses_[rank].has_value(); }

  /// "rank 2 (node7)".
  std::string describe(int rank) const;

  /// For a transfer with a rank that is lost.
  Error error_for(int rank) const;

  /// As Transport::check_among(). A loss counts after half a second, so that an op can finish in
  /// which that rank has done its part.
  void check_among(std::span<const int> ranks) const;

 private:
  struct Loss {
    Clock::time_point time;
    std::string what;
  };

  std::vector<std::string> hosts_;
  std::vector<std::optional<Loss>> losses_;  // By rank.
  std::vector<int> order_;                   // The lost ranks, earliest first.
};

}  // namespace halay
