#pragma once

#include <halay/runtime.h>

#include <functional>
#include <iostream>
#include <string>
#include <variant>
#include <vector>

namespace CLI {
class App;
}

/// One command-line option. A number must be positive; a list takes the positional arguments.
struct Option {
  std::string name;
  std::variant<std::int64_t*, double*, std::string*, std::vector<std::string>*> value;
  std::string help;
  bool required = false;
};

/// The frame of a program: reads the options, starts Halay, runs `body` and reports its errors.
/// Returns the exit code.
int run_program(int argc, char** argv, const std::string& description,
                const std::vector<Option>& options, const std::function<void()>& body);

/// The same for a program that sets up its options itself.
int run_program(int argc, char** argv, CLI::App& app, const std::function<void()>& body);

/// The standard output on rank 0, and nowhere on the other ranks.
std::ostream& root_output();
