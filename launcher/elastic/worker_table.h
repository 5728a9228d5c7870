#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>

#include "launcher/elastic/actions.h"
#include "launcher/elastic/rules.h"
#include "launcher/elastic/worker.h"
#include "launcher/job/rank_states.h"

namespace halay::launcher {

/// Follows the workers' processes by their supervisors' reports, and sees to it that those which
/// are out also end. It knows nothing of rounds, and is a pure state machine.
class WorkerTable {
 public:
  /// Both must outlive it.
  WorkerTable(const Rules& rules, Actions& actions) : rules_(rules), actions_(actions) {}

  Worker& add(const Slot& slot, Duration now);

  /// Null once it is forgotten.
  Worker* find(int number);

  bool is_empty() const { return workers_.empty(); }

  /// The oldest first.
  template <typename Predicate>
  Workers select(Predicate is_meant) {
    Workers chosen;
    for (auto& [number, worker] : workers_) {
      if (std::invoke(is_meant, worker)) chosen.push_back(&worker);
    }
    return chosen;
  }

  template <typename Predicate>
  int count(Predicate is_meant) const {
    return static_cast<int>(std::ranges::count_if(
        workers_, [&](const auto& entry) { return std::invoke(is_meant, entry.second); }));
  }

  /// See connection.h and Hub::Arrival. Returns the loss that `report` tells of, if any.
  std::optional<Loss> take(Worker& worker, const StringList& report, Duration now);

  /// Kills a worker that has been silent or stopped for too long, and returns that loss.
  std::optional<Loss> check(Worker& worker, Duration now);

  /// It is out, and is killed unless it has ended after `patience`.
  void retire(Worker& worker, Duration patience, Duration now);

  /// Kills those whose time is up, and forgets those that are gone.
  void sweep(Duration now);

  /// For the GracePeriod: the members at their ranks, and the others after them.
  RankStates as_ranks() const;

 private:
  void cut_off(Worker& worker);

  const Rules& rules_;
  Actions& actions_;
  std::map<int, Worker> workers_;
  int next_number_ = 0;
};

}  // namespace halay::launcher
