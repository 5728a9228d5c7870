#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/elastic/actions.h"
#include "launcher/elastic/change_log.h"
#include "launcher/elastic/round.h"
#include "launcher/elastic/slot_pool.h"
#include "launcher/elastic/worker_table.h"

namespace halay::launcher {

/// Sees to it that each wait of an elastic job says what it is for, and has an end. It is a pure
/// state machine.
class Deadlines {
 public:
  using Losses = std::vector<std::pair<Worker*, Loss>>;

  struct Shortage {
    int present, needed;
    bool is_of_slots;  ///< Otherwise of ranks.
  };

  /// All must outlive it.
  Deadlines(const Rules& rules, Actions& actions, WorkerTable& workers, const SlotPool& slots,
            ChangeLog& log)
      : rules_(rules), actions_(actions), workers_(workers), slots_(slots), log_(log) {}

  /// A worker has the state, and trains.
  void note_training(const Worker& worker, Duration now);

  /// The workers whose time to reach the next round is over. They are to be killed.
  Losses find_late(const Round& round, Duration now);

  /// Call for as long as the shortage lasts. Returns why the job is to end, once it is.
  std::optional<std::string> wait_for(const Shortage& shortage, const Round& round, Duration now);

  void end_shortage();
  bool has_shortage() const { return short_since_.has_value(); }

 private:
  void find_stragglers(const Round& round, Duration now, Losses& late);
  void find_late_newcomers(Duration now, Losses& late);

  const Rules& rules_;
  Actions& actions_;
  WorkerTable& workers_;
  const SlotPool& slots_;
  ChangeLog& log_;

  std::optional<Duration> start_up_;  // How long the first worker has taken until it trained.
  int named_round_ = -1;              // The last whose stragglers were named.
  std::optional<Duration> short_since_;
  bool has_named_shortage_ = false;
};

}  // namespace halay::launcher
