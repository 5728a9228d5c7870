#pragma once

#include <map>
#include <string>

namespace halay::launcher {

/// Environment variables by name.
using Variables = std::map<std::string, std::string>;

/// The value of an environment variable, or "" if it is not set.
std::string variable(const char* name);

Variables environment();

}  // namespace halay::launcher
