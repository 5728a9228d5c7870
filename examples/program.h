#pragma once

#include <halay/runtime.h>

#include <functional>
#include <iostream>

#include "support/command_line.h"

namespace cli = halay::cli;

/// The frame of a program: starts Halay, reads the options, runs `body` and reports its errors.
/// Returns the exit code.
int run_program(int argc, char** argv, const cli::Program& program,
                const std::function<void()>& body);

/// The standard output on rank 0, and nowhere on the other ranks.
std::ostream& root_output();
