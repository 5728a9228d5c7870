#pragma once

#include <memory>

#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// mpirun if there is a usable one, unless the options say otherwise. It tells the user of one that
/// it passes over. If this process is a rank itself, it first unsets what would make the new ranks
/// take themselves for that one. Throws Failure.
std::unique_ptr<Spawner> choose_spawner(const Options& options);

}  // namespace halay::launcher
