#pragma once

#include <stdexcept>
#include <string>
#include <vector>

namespace halay::launcher {

/// A program and its arguments.
using Command = std::vector<std::string>;

/// Ends halayrun with a message and an exit code.
struct Failure : std::runtime_error {
  Failure(int code, const std::string& message) : std::runtime_error(message), code(code) {}
  int code;
};

/// Where a shell would find `program`. Throws Failure with the shell's code: 127 if it is missing,
/// 126 if it cannot be run.
std::string find_program(const std::string& program);

/// Becomes `command`, or throws Failure.
[[noreturn]] void execute(Command command);

/// Turns any word into one that mpirun passes on untouched: it would take ":" or "--mca" among a
/// program's arguments for its own.
std::string encode(const std::string& word);
std::string decode(const std::string& word);

}  // namespace halay::launcher
