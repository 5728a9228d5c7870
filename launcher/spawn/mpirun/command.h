#pragma once

#include "launcher/spawn/plan.h"

namespace halay::launcher {

/// The Open MPI that launches the job.
struct MpiInstallation {
  std::string mpirun;
  int major_version = 0;
};

/// Finds mpirun and asks for its version. Throws Failure unless it is Open MPI 4 or later.
MpiInstallation find_mpi();

/// Throws Failure.
Plan make_plan(const Options& options, const MpiInstallation& mpi);

}  // namespace halay::launcher
