#pragma once

// Environment variables. getenv can crash while another thread calls setenv, as MPI's start and
// Python's os.environ do, so the runtime reads a copy. Thread-safe once that is made.

#include <map>
#include <string>

namespace halay {

/// Environment variables by name.
using Variables = std::map<std::string, std::string>;

/// All of them as they are now.
Variables environment();

/// From now on, variable() answers from a copy of the environment as it is now.
void copy_environment();

/// The value of an environment variable, or "" if it is not set.
std::string variable(const char* name);

}  // namespace halay
