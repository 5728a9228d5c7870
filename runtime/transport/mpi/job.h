#pragma once

// All that the rest of the runtime knows of MPI.

#include <halay/runtime.h>

#include "runtime/transport/bootstrap.h"

namespace halay::mpi {

/// Connects this rank to `members`, who must all call it. Starts MPI if a launcher started this
/// process and the application has not done so. With neither, it returns nothing, and MPI stays
/// untouched. `before_finalize` is called at the start of MPI_Finalize, whoever calls that. Throws
/// if the ranks cannot work as one job.
std::optional<JobConnection> connect(const Members& members, void (*before_finalize)());

/// Finalizes MPI if connect() started it. After a Transport::abort() it does not, since that could
/// wait for ever. The launcher then ends the job instead.
void finalize_if_ours();

/// The library's name and version. It does not start MPI.
std::string describe_library();

}  // namespace halay::mpi
