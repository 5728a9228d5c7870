#pragma once

#include <memory>

#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// A spawner that needs no MPI. It runs a daemon on each host: as its own child, through one
/// connection of ssh, or as a step of Slurm. Plans the job, and starts nothing yet. Throws Failure.
std::unique_ptr<Spawner> make_direct(const Options& options);

}  // namespace halay::launcher
