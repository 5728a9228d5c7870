#pragma once

// Who starts and ends MPI in this process.

#include <halay/runtime.h>

#include "runtime/transport/mpi/communicator.h"

namespace halay::mpi {

/// The job's ranks. Starts MPI if a launcher started this process and the application has not done
/// so; with neither, it is a world of one and MPI stays untouched. `before_finalize` is called at
/// the start of MPI_Finalize, whoever calls that. Throws if the ranks cannot work as one job.
Communicator join_world(const Members& members, void (*before_finalize)());

/// After a failure, MPI_Finalize could wait for ever. The launcher then ends the job instead.
void skip_finalize();

/// Finalizes MPI if join_world() started it.
void finalize_if_ours();

}  // namespace halay::mpi
