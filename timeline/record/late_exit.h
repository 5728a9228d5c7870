#pragma once

// A program may fail after its timeline has ended, as one does that shuts Halay down in a `finally`
// block. The file must not show such a job as a success.

#include <string>

#include "timeline/record/events.h"

namespace halay::timeline {

/// Adds a rank's EXIT event to the finished trace at `path`, at the trace's time `end`.
void append_exit(const std::string& path, int rank, Nanoseconds end, int status);

/// If this process exits with a status other than 0, it calls append_exit(). This replaces
/// an earlier request.
void note_late_exit_in(const std::string& path, int rank, Nanoseconds end);

/// Withdraws the request.
void note_no_late_exit();

}  // namespace halay::timeline
