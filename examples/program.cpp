#include "examples/program.h"

#include <string>

int run_program(int argc, char** argv, const cli::Program& program,
                const std::function<void()>& body) {
  try {
    halay::init();
    try {
      const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
      if (!answer.empty()) {
        root_output() << answer;
        return 0;
      }
    } catch (const cli::UsageError& error) {
      if (halay::rank() == 0) std::cerr << program.name + ": " + error.what() + '\n';
      halay::shutdown();  // Rank 0 can print before another rank's exit ends the job.
      return cli::UsageError::kExitCode;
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
