#include <dlfcn.h>

#include <CLI/CLI.hpp>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "launcher/launch.h"
#include "launcher/wrap.h"

namespace halay::launcher {
namespace {

constexpr int kUsage = 2;
constexpr int kMostRanks = 4096;

void print_build() {
  void* runtime = dlopen(HALAY_RUNTIME, RTLD_NOW);
  void* print = runtime != nullptr ? dlsym(runtime, "halay_print_build") : nullptr;
  if (print == nullptr)
    throw Failure(EXIT_FAILURE, std::string("cannot load the runtime: ") + dlerror());
  reinterpret_cast<void (*)()>(print)();
}

int run(int argc, char** argv) {
  CLI::App app("Starts a Halay job on this host, or wraps one rank that mpirun or srun started.",
               "halayrun");
  app.usage("Usage: halayrun [OPTIONS] PROGRAM [ARGS...]");
  app.allow_non_standard_option_names();
  app.prefix_command();
  app.set_version_flag("-v,--version", "halayrun " HALAY_VERSION);
  int ranks = 0;
  std::string timeline;
  bool no_bind = false, encoded = false, check_build = false;
  app.add_option("-np,--num-proc", ranks, "Start this many ranks; may exceed the cores")
      ->check(CLI::Range(1, kMostRanks));
  app.add_option("--timeline", timeline, "Write a Chrome trace of all ranks to this file");
  app.add_flag("--no-bind", no_bind, "Share the cores by thread counts only, not by affinity");
  app.add_flag("-cb,--check-build", check_build, "List what is built, and the GPUs found");
  app.add_flag("--encoded", encoded)->group("");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsage;
  }

  if (check_build) {
    print_build();
    return 0;
  }

  Command command = app.remaining();
  if (!command.empty() && command.front() == "--") {
    command.erase(command.begin());
  } else if (!command.empty() && command.front().starts_with('-')) {
    throw Failure(kUsage, "unknown option " + command.front() + "; see halayrun --help");
  }
  if (command.empty()) throw Failure(kUsage, "no program to run; try halayrun -np 2 ./train");
  if (encoded) std::ranges::transform(command, command.begin(), decode);
  // Absolute, since the program may change its folder before init().
  if (!timeline.empty()) setenv("HALAY_TIMELINE", std::filesystem::absolute(timeline).c_str(), 1);

  if (ranks > 0) return launch_job(ranks, command, !no_bind);
  wrap_rank(std::move(command), !no_bind);
}

}  // namespace
}  // namespace halay::launcher

int main(int argc, char** argv) {
  try {
    return halay::launcher::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << std::string("halayrun: ") + error.what() + '\n';
    const auto* failure = dynamic_cast<const halay::launcher::Failure*>(&error);
    return failure != nullptr ? failure->code : EXIT_FAILURE;
  }
}
