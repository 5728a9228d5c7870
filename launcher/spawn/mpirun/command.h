#pragma once

#include "launcher/spawn/mpirun/installation.h"
#include "launcher/spawn/plan.h"

namespace halay::launcher {

/// Throws Failure.
Plan make_plan(const Options& options, const MpiInstallation& mpi);

}  // namespace halay::launcher
