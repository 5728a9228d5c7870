#pragma once

// Brings libmpi and the module into the process. Neither is ever unloaded.

#include <filesystem>
#include <string>

#include "runtime/transport/mpi/module.h"

namespace halay::mpi {

/// Null until load_module() has succeeded. Any thread may call it, also in an exit handler.
Module* loaded_module();

/// Returns why there is no fitting MPI, or nothing. It changes the environment for a moment.
/// `mpirun` is the program that has started this rank, or would.
std::string load_module(const std::filesystem::path& mpirun);

}  // namespace halay::mpi
