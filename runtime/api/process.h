#pragma once

// What a process owes its engines when it exits, forks or finalizes MPI.

#include <halay/runtime.h>

#include <memory>
#include <optional>

namespace halay {

class Engine;

/// Joins the job and starts an engine. A clean exit or MPI_Finalize shuts it down. A failing exit
/// waits for nobody and skips MPI_Finalize, so that the launcher ends the other ranks.
std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings);

/// Call once CUDA is in use. Exit handlers run in reverse order, and the shutdown needs the driver.
void exit_before_cuda();

/// True in the child of a fork, which has no engine's thread and no right to MPI's state.
bool is_forked_child();

/// Throws InvalidUsage in such a child.
void require_original_process();

}  // namespace halay
