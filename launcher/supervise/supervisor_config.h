#pragma once

#include <string>
#include <string_view>

#include "launcher/base/strings.h"
#include "support/clock.h"

namespace halay::launcher {

/// Tells the ranks whether the user's output is a terminal, since their own always is.
inline constexpr const char* kTerminalVariable = "HALAYRUN_TERMINAL";

/// From halayrun to all supervisors, in one variable.
struct SupervisorConfig {
  static constexpr const char* kVariable = "HALAYRUN_BRIEFING";

  std::string version;  ///< Comes first in every version. If it is another, the rest is not read.
  std::string folder;
  StringList network;  ///< For use_network.
  /// At its exit, Open MPI 5's mpirun drops what it has not yet printed of other hosts' output. So
  /// with such hosts, a supervisor stays until SIGCONT says that all has arrived.
  bool has_other_hosts = false;
  bool delays_aborts = false;  ///< See abort_delay.h.
  Duration heartbeat{0};       ///< The time between two "alive" reports.
  StringList restored;         ///< "NAME=value" or "NAME", for each variable that mpirun changes.

  std::string write() const;
  static SupervisorConfig read(std::string_view text);
};

}  // namespace halay::launcher
