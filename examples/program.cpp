#include "examples/program.h"

#include <CLI/CLI.hpp>

namespace {

void add_option(CLI::App& app, const Option& option) {
  std::visit(
      [&]<typename T>(T* value) {
        CLI::Option* added = app.add_option(option.name, *value, option.help);
        added->required(option.required);
        if constexpr (std::is_arithmetic_v<T>) {
          const auto positive = [](const std::string& text) {
            const double number = std::strtod(text.c_str(), nullptr);
            return number > 0 && number <= 1e9 ? "" : "must be above 0 and at most 1e9";
          };
          added->check(positive)->capture_default_str();
        }
      },
      option.value);
}

}  // namespace

int run_program(int argc, char** argv, const std::string& description,
                const std::vector<Option>& options, const std::function<void()>& body) {
  CLI::App app(description);
  for (const Option& option : options) add_option(app, option);
  return run_program(argc, argv, app, body);
}

int run_program(int argc, char** argv, CLI::App& app, const std::function<void()>& body) {
  try {
    halay::init();
    try {
      app.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (halay::rank() == 0) app.exit(error);
      halay::shutdown();  // Rank 0 can print before another rank's exit ends the job.
      return error.get_exit_code() == 0 ? 0 : 2;
    }
    body();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string(error.what()) + '\n';
    return 1;
  }
}

std::ostream& root_output() {
  static std::ostream nowhere(nullptr);
  return halay::rank() == 0 ? std::cout : nowhere;
}
