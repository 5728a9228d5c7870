#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "launcher/elastic/rules.h"
#include "launcher/elastic/worker.h"
#include "launcher/hosts/host_list.h"

namespace halay::launcher {

/// The slots in which an elastic job may start workers, with the pauses after failures and the bans
/// of hosts. A ban only keeps new workers away. It is a pure state machine.
class SlotPool {
 public:
  struct Penalty {
    std::string ban;  ///< A line for the user, if the host has just been banned.
    Duration pause{0};
    bool keeps_failing = false;
  };

  /// `rules` must outlive it.
  explicit SlotPool(const Rules& rules) : rules_(rules) {}

  void set_hosts(const std::vector<Host>& hosts);

  /// Marks those of `workers` for which their hosts no longer have a slot, and unmarks the others.
  void mark_unlisted(Workers workers) const;

  /// Up to `most` slots that can be filled now, beside those of the `running` workers.
  std::vector<Slot> find_free(const Workers& running, int most, Duration now) const;

  /// Those of the listed hosts that are not banned for good.
  int count_slots() const;

  bool has_one_slot() const { return hosts_.size() == 1 && count_slots() == 1; }

  Penalty take_failure(const Worker& worker, Loss::Kind kind, Duration now);

  /// A machine that has got SIGTERM is about to go down, so it gets no workers for a while.
  void take_sigterm(const std::string& machine, Duration now);

  /// " node1 is banned.", for each reason why a listed host gets no workers now.
  std::string explain_closed_hosts(Duration now) const;

 private:
  struct Pause {
    int failures = 0;  // In a row.
    Duration until{0};
  };

  struct Machine {
    int slots = 0;
    std::map<int, Pause> pauses;  // By slot.
    int bans = 0;
    Duration banned_until{0}, leaves_until{0};

    bool is_open(Duration now) const { return now >= std::max(banned_until, leaves_until); }
  };

  struct Entry : Host {
    std::string machine;
  };

  std::string ban(const Slot& slot, Duration now);

  const Rules& rules_;
  std::vector<Entry> hosts_;
  std::map<std::string, Machine> machines_;
};

}  // namespace halay::launcher
