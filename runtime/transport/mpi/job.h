#pragma once

// With finalize.h, all that the rest of the runtime knows of MPI.

#include <halay/runtime.h>

#include <functional>

#include "runtime/transport/bootstrap.h"

namespace halay::mpi {

/// Is told whom connect() waits for from now on, or nothing where that is not known.
using Awaited = std::function<void(const std::string&)>;

/// Connects this rank to `members`, who must all call it. Starts MPI if a launcher started this
/// process and the application has not done so. With neither, it returns nothing, and MPI stays
/// untouched. `before_finalize` is called at the start of MPI_Finalize, whoever calls that. Throws
/// if the ranks cannot work as one job. It blocks without a limit, as MPI's calls do, so it needs a
/// thread of its own. Only one call may run at a time, and none after MPI_Finalize.
std::optional<JobConnection> connect(const Members& members, void (*before_finalize)(),
                                     const Awaited& awaited);

/// Throws InvalidUsage after MPI_Finalize.
void require_not_finalized();

bool is_finalized();

/// Whether the launcher offers what this MPI needs to find the other ranks. A plain srun may not.
bool suits_launcher();

/// Whether MPI has been started, and not yet finalized.
bool is_running();

/// The library's name and version. It does not start MPI.
std::string describe_library();

}  // namespace halay::mpi
