#pragma once

#include <stdexcept>
#include <string>

namespace halay::launcher {

/// The exit code for a bad option or input file.
inline constexpr int kUsage = 2;

/// Ends halayrun with a message and an exit code.
struct Failure : std::runtime_error {
  Failure(int code, const std::string& message) : std::runtime_error(message), code(code) {}
  int code;
};

/// The exit code that goes with an exception.
int code_of(const std::exception& error);

/// What errno means.
std::string system_reason();

/// Prints "halayrun: MESSAGE" to the standard error, in one write.
void tell_user(const std::string& message);

}  // namespace halay::launcher
