#pragma once

// What a process owes its engines and the other ranks when it exits or finalizes MPI. A clean exit
// or MPI_Finalize shuts the engines down. A failing exit waits for nobody and skips MPI_Finalize,
// so that the launcher ends the job.

#include <memory>

#include "runtime/engine/engine.h"

namespace halay {

/// Makes an uncaught halay::Error end the process with its message. A terminate handler of the
/// application's own stays.
void report_uncaught_errors();

/// Call after MPI has started, so that the handler runs before those of MPI's own libraries.
void watch_for_exit();

/// Takes an engine, which is then shut down at the end of the process.
std::shared_ptr<Engine> keep_until_end(std::unique_ptr<Engine> engine);

/// Those that it has taken and that still exist, oldest first.
std::vector<std::shared_ptr<Engine>> live_engines();

/// Call after a runtime has left its job. Without MPI, a process that has left all of them owes
/// nothing more, and may end without its exit handlers, as Python's forked processes do.
void note_departure();

/// Counts the unfinished starts of a launched job. While there is one, MPI cannot be finalized.
void count_start(int change);

/// For the start of MPI_Finalize.
void before_finalize();

}  // namespace halay
