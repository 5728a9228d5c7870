#pragma once

// With installation.h, all that the rest of the launcher knows of mpirun.

#include <memory>

#include "launcher/spawn/mpirun/installation.h"
#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// Plans the job, and starts nothing yet. Throws Failure.
std::unique_ptr<Spawner> make_mpirun(const Options& options, const MpiInstallation& mpi);

}  // namespace halay::launcher
