#pragma once

// The job that a launcher has started this process for.

#include <halay/runtime.h>

#include <memory>
#include <optional>

namespace halay {

/// Joins the job and starts an engine, which ends with the process as job_end.h describes. After a
/// timeout or an interruption the start goes on, and the next call waits for it again.
std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings);

/// The same for the ranks that meet through a store. A start that throws leaves nothing behind,
/// unless the ranks have chosen MPI.
std::shared_ptr<Engine> start_engine(const Rendezvous& rendezvous,
                                     const std::optional<Settings>& settings);

}  // namespace halay
