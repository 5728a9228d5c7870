#pragma once

#include <optional>
#include <string>

#include "launcher/base/strings.h"

namespace halay::launcher {

/// The Open MPI that launches the job.
struct MpiInstallation {
  std::string mpirun;
  int major_version = 0;
};

struct MpiSearch {
  std::optional<MpiInstallation> found;  ///< The first through which a job can be launched.
  StringList problems;                   ///< Why each mpirun before that is of no use.
  std::string remedy;                    ///< What gets the user a job with MPI, if none is found.
};

/// Tries HALAY_MPIRUN or else the build's mpirun, then the one on PATH, and then that of the Python
/// environment which holds this program. Each gets `limit` to tell its version.
MpiSearch find_mpi(Duration limit);

}  // namespace halay::launcher
