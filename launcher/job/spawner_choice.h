#pragma once

#include <memory>

#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// If this process is a rank itself, unsets what would make the new ranks take themselves for that
/// one. Returns whether it is a rank of mpirun. Throws Failure.
bool leave_enclosing_job();

/// mpirun if there is a usable one, unless the options say otherwise. It tells the user of one that
/// it passes over. It first calls leave_enclosing_job(). Throws Failure.
std::unique_ptr<Spawner> choose_spawner(const Options& options);

}  // namespace halay::launcher
