#pragma once

// What a worker hears from halayrun, and from the system. Thread-safe.

#include <optional>
#include <string>

#include "runtime/elastic/protocol.h"

namespace halay::elastic {

/// The last that has arrived. It does not wait for halayrun.
std::optional<Assignment> newest_assignment();

/// Why no round will follow: halayrun has said so, is stopping the job, or is lost.
std::optional<std::string> end_of_job();

/// Throws Aborted once the round has failed, or the job has ended.
void require_live_round(int round);

/// Unless the program handles or ignores SIGTERM, that signal from now on only tells halayrun that
/// this worker is leaving.
void leave_on_sigterm();
bool has_got_sigterm();

}  // namespace halay::elastic
