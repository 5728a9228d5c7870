#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launcher/elastic/actions.h"
#include "launcher/elastic/rules.h"
#include "launcher/elastic/worker_table.h"

namespace halay::launcher {

/// Knows which machines reach halayrun but not each other, and chooses the side that goes on. One
/// supervisor of each machine probes the others; see PeerProbe. It is a pure state machine.
class Partitions {
 public:
  using Losses = std::vector<std::pair<Worker*, Loss>>;

  /// All must outlive it.
  Partitions(const Rules& rules, Actions& actions, WorkerTable& workers)
      : rules_(rules), actions_(actions), workers_(workers) {}

  /// The report "unreached".
  void take_report(const Worker& worker, const StringList& report);

  /// Tells the probes of the machines that have come and gone. Call it before the questions below.
  void advance();

  /// Has the probes try all machines at once. Until they have, the members count as unconfirmed.
  void check_again();
  bool are_members_confirmed();

  /// `workers`, without the newcomers that have yet to reach the members and each other.
  Workers admit(Workers workers) const;

  /// "a and b could not reach each other for 30 s", if that is so for two members' hosts.
  std::optional<std::string> find_cut_among_members(Duration now);

  /// The workers that have to go because of a cut. Members are among them only once they have all
  /// enlisted, since the choice depends on their commits.
  Losses choose_losers(Duration now);

 private:
  enum class Reach : std::uint8_t { Unconfirmed, Failing, Lost };

  struct Machine {
    int prober;     // A worker.
    int listed_in;  // The first order that has named this machine.
    int answered = 0;
    std::map<std::string, Reach> unreached{};
  };

  using Cuts = std::vector<std::pair<std::string, std::string>>;

  void send_orders();
  bool reaches(const std::string& from, const std::string& to) const;
  Cuts find_cuts(Reach least, Duration now);
  const std::string& host_of(const std::string& machine);

  const Rules& rules_;
  Actions& actions_;
  WorkerTable& workers_;

  std::map<std::string, Machine> machines_;  // Those that have a probe.
  int serial_ = 0;                           // Of the last order.
  int checked_in_ = 0;                       // The order of the last check_again().
};

}  // namespace halay::launcher
