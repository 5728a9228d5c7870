#pragma once

// The last steps of halayrun, in a fixed job and in an elastic one.

#include <functional>
#include <optional>
#include <string>

#include "launcher/base/failure.h"
#include "launcher/job/caller_link.h"
#include "launcher/job/grace_period.h"
#include "launcher/job/relay.h"

namespace halay::launcher {

/// What there is to say about a job that has ended.
struct Outcome {
  std::optional<std::string> missing_timeline{};
  std::optional<std::string> bad_ending{};  ///< Said instead of the failure after a signal to end.
  std::optional<Failure> failure{};
  bool caller_names_failure = false;
};

/// The parts of a main loop.
struct JobLoop {
  Relay& relay;
  const std::optional<CallerLink>& caller;
  GracePeriod& grace;
  const Duration& now;
  std::function<void()> step;  ///< It must advance `now`.
};

/// Passes on the rest of the ranks' output, then calls `judge` and writes the last lines. Returns
/// the code to exit with. After a signal to end, it dies of that signal instead.
int conclude(const JobLoop& loop, const std::function<Outcome()>& judge);

}  // namespace halay::launcher
