#pragma once

// The job that a launcher has started this process for, and what the process owes its engines when
// it exits or finalizes MPI.

#include <halay/runtime.h>

#include <memory>
#include <optional>

namespace halay {

/// Joins the job and starts an engine. A clean exit or MPI_Finalize shuts it down. A failing exit
/// waits for nobody and skips MPI_Finalize, so that the launcher ends the other ranks.
std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings);

}  // namespace halay
