#pragma once

#include <string>
#include <string_view>

#include "launcher/base/strings.h"
#include "launcher/channel/ticket.h"
#include "runtime/core/supervisor_link.h"

namespace halay::launcher {

/// Tells the ranks whether the user's output is a terminal, since their own always is.
inline constexpr const char* kTerminalVariable = "HALAYRUN_TERMINAL";

/// From halayrun to all supervisors, in one variable. It holds the job's secret, so it is on no
/// command line, and the ranks do not inherit it.
struct SupervisorConfig {
  static constexpr const char* kVariable = kBriefingVariable;

  /// These two come first in every version. If the version is another, the rest is not used.
  std::string version;
  Ticket ticket;

  std::string folder;
  StringList network;  ///< For use_network.
  Liveness liveness;
  Duration start_timeout{0};
  Duration grace_period{0};
  long window = 0;          ///< The credit with which each side starts, in bytes.
  long open_files = 0;      ///< The user's soft limit, which halayrun has raised for itself.
  bool sends_input = true;  ///< If not, the ranks get what the spawner gives their supervisors.
  bool has_caller = false;  ///< See launcher/job/caller_link.h.
  StringList variables;     ///< "NAME=value" to set, or "NAME" to unset.
  StringList defaults;      ///< "NAME=value" to set unless it is.

  std::string write() const;
  static SupervisorConfig read(std::string_view text);
};

}  // namespace halay::launcher
