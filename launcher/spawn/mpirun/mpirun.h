#pragma once

// All that the rest of the launcher knows of mpirun.

#include <memory>

#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// Plans the job, and starts nothing yet. Throws Failure.
std::unique_ptr<Spawner> make_mpirun(const Options& options);

}  // namespace halay::launcher
