#pragma once

#include "launcher/channel/ticket.h"
#include "launcher/job/rank_states.h"

namespace halay::launcher {

/// A limit of 0 is off.
struct Limits {
  Duration start{0};
  Liveness liveness{};
  Duration stall_report{0};
  Duration stall_timeout{0};
};

/// Watches the waits that no rank can judge by itself: for the ranks to start, for a silent host,
/// in init(), and in MPI_Finalize or for the last ranks to exit.
class Waits {
 public:
  struct Finding {
    std::string text;
    bool gives_up = false;
  };

  Waits(Limits limits, bool has_mpi) : limits_(limits), has_mpi_(has_mpi) {}

  /// Marks the ranks of lost hosts, and says which.
  std::optional<Finding> find_lost_hosts(RankStates& ranks, Duration now) const;

  std::optional<Finding> look(const RankStates& ranks, Duration now);

 private:
  std::optional<Finding> watch_start(const RankStates& ranks, Duration now);
  std::optional<Finding> watch_init(const RankStates& ranks, Duration now);
  std::optional<Finding> watch_finalize(const RankStates& ranks, Duration now);
  std::optional<Finding> watch_exit(const RankStates& ranks, Duration now);
  Duration for_start(Duration limit) const;

  Limits limits_;
  bool has_mpi_;
  long started_ = 0;
  Duration last_start_{0}, last_report_{0};
  bool has_named_workers_ = false;
};

/// The text for ranks that have exited without calling init(), while others wait in it.
std::string explain_skipped_init(const RankStates& ranks);

}  // namespace halay::launcher
