#pragma once

// Libraries that are loaded while the program runs.

#include <filesystem>
#include <string>

#include "support/environment.h"

namespace halay {

/// A handle for dlsym, or else why there is none.
struct SharedLibrary {
  void* handle = nullptr;
  std::string problem;
};

/// Loads a path or a name, and keeps its symbols to itself. While its constructors run, those of
/// `defaults` that the environment lacks are set.
SharedLibrary open_library(const std::string& file, const Variables& defaults = {});

/// Where Halay's libraries are: beside the one that holds this code, or in ../lib for a program.
std::filesystem::path own_library_folder();

/// `path` in the Python environment into which pip has installed Halay. Empty without one.
std::filesystem::path in_python_environment(const std::filesystem::path& path);

/// Loads a module that is installed with those libraries.
SharedLibrary open_module(const std::string& name);

/// The file that holds a function.
std::string file_of(const void* function);

}  // namespace halay
