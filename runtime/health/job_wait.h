#pragma once

#include <halay/settings.h>

#include <functional>
#include <string>
#include <vector>

#include "support/clock.h"

namespace halay {

/// A wait for other ranks while no engine runs, and so no Watchdog: before its start or after its
/// end. The ranks that are missing are found among this host's processes.
struct JobWait {
  std::string call;  ///< As users know it. The other ranks have a CallMark of this name.

  /// Blocks for about the given time at most.
  std::function<bool(Duration)> is_done;

  /// False if the rank's supervisor does that, who sees all hosts.
  bool watches_the_time = true;

  /// A rank that runs but has not made the call is waited for without a limit.
  bool is_patient = false;

  /// Whom the call waits for, if it knows. Optional.
  std::function<std::string()> awaited{};

  /// The ranks of other hosts that have lately said that they are working. Optional.
  std::function<std::vector<int>()> working{};
};

/// Warns at the settings' stall time, and throws Timeout at their limit. Throws Aborted when the
/// supervisor says that the job has failed, and whatever the interruption check throws.
void wait_for_job(const JobWait& wait, const Settings& settings);

}  // namespace halay
