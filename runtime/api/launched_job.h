#pragma once

// The job that a launcher has started this process for.

#include <halay/runtime.h>

#include <functional>
#include <memory>
#include <optional>

#include "runtime/transport/bootstrap.h"

namespace halay {

/// Joins the job and starts an engine, which ends with the process as job_end.h describes. After a
/// timeout or an interruption the start goes on, and the next call waits for it again.
std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings);

/// The same for the ranks that meet through a store. A start that throws leaves nothing behind,
/// unless the ranks have chosen MPI.
std::shared_ptr<Engine> start_engine(const Rendezvous& rendezvous,
                                     const std::optional<Settings>& settings);

/// Starts an engine among the ranks of `job`, or alone. `adjust` may change what they have agreed.
std::shared_ptr<Engine> start_on(std::optional<JobConnection> job,
                                 const std::optional<Settings>& settings,
                                 const std::function<void(Membership&)>& adjust = nullptr);

/// The settings that limit a start's waits. A bad one is reported later, by all ranks together.
Settings limits_for_start(const std::optional<Settings>& given);

}  // namespace halay
