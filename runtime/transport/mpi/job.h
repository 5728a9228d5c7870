#pragma once

// With finalize.h, all that the rest of the runtime knows of MPI.

#include <halay/runtime.h>

#include <filesystem>
#include <functional>

#include "runtime/transport/bootstrap.h"
#include "runtime/transport/library_report.h"

namespace halay::mpi {

/// Is told whom connect() waits for from now on, or nothing where that is not known.
using Awaited = std::function<void(const std::string&)>;

/// Loads MPI if a launcher started this process, or the application has started MPI. Throws if
/// there are other ranks and no fitting MPI, and after MPI_Finalize. It belongs on the
/// application's thread, since loading changes the environment and takes an unknown time.
void prepare(const Members& members);

/// After prepare(), connects this rank to `members`, who must all call it. Starts MPI if the
/// application has not done so. A process that is alone without MPI gets nothing. `before_finalize`
/// is called at the start of MPI_Finalize, whoever calls that. Throws if the ranks cannot work as
/// one job. It blocks without a limit, as MPI's calls do, so it needs a thread of its own. Only one
/// call may run at a time.
std::optional<JobConnection> connect(const Members& members, void (*before_finalize)(),
                                     const Awaited& awaited);

bool is_finalized();

/// Whether the launcher offers what this MPI needs to find the other ranks. A plain srun may not.
/// If it does, this loads MPI, and is false if there is none.
bool suits_launcher();

/// Whether MPI has been started, and not yet finalized.
bool is_running();

/// The library that a rank of `mpirun` would use. It loads MPI, but does not start it.
LibraryReport describe_library(const std::filesystem::path& mpirun);

}  // namespace halay::mpi
