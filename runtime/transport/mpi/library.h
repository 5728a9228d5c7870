#pragma once

// Finds and loads libmpi. The module works with any library of the family whose headers it was
// built with: Open MPI's, or that of MPICH and its relatives.

#include <filesystem>
#include <string>

#include "support/shared_library.h"

namespace halay::mpi {

bool is_built_for_open_mpi();

/// "Open MPI" or "MPICH".
const char* family_name();

/// The commands that install a library of that family.
const char* install_commands();

/// The handle of an MPI library that is in this process already, of any family, or null.
void* find_loaded_library();

/// Loads the first of these, and makes its symbols global: a library that is in the process, that
/// of HALAY_MPI_LIBRARY, that beside `mpirun`, the build's, the system's, and that of the Python
/// environment which holds Halay. Throws InvalidSetting if the setting names none that fits.
SharedLibrary load_library(const std::filesystem::path& mpirun, const Variables& defaults);

/// The file that a loaded library came from.
std::string library_file(void* handle);

}  // namespace halay::mpi
