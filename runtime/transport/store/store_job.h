#pragma once

#include <halay/store.h>

#include <optional>
#include <string>

#include "runtime/transport/bootstrap.h"

namespace halay::store {

/// Meets the other ranks through the store, and connects to them: by Unix sockets if all are on one
/// host, and otherwise by UCX. The transport keeps the store alive. Every rank must call it.
///
/// `mpi_job` names the MPI job in which this process has the same rank and size, or is empty. If
/// all ranks name the same one, it returns nothing, and they are to use MPI.
std::optional<JobConnection> connect(const Rendezvous& rendezvous, const Settings& settings,
                                     const std::string& mpi_job);

}  // namespace halay::store
