#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/elastic/loop/launch_elastic.h"
#include "launcher/hosts/probe.h"
#include "launcher/hosts/ssh.h"
#include "launcher/job/launch.h"
#include "launcher/placement/binding.h"
#include "launcher/spawn/direct/daemon.h"
#include "launcher/spawn/mpirun/installation.h"
#include "launcher/supervise/supervisor.h"
#include "launcher/supervise/timeline_observer.h"
#include "runtime/core/launch_environment.h"

namespace halay::launcher {
namespace {

void print_build(const Options& options) {
  void* runtime = dlopen(HALAY_RUNTIME, RTLD_NOW);
  void* print = runtime != nullptr ? dlsym(runtime, "halay_print_build") : nullptr;
  if (print == nullptr)
    throw Failure(EXIT_FAILURE, std::string("cannot load the runtime: ") + dlerror());
  const MpiSearch search = find_mpi(options.start_timeout);
  std::error_code ignored;
  const std::filesystem::path mpirun =
      std::filesystem::canonical(search.found ? search.found->mpirun : "", ignored);
  reinterpret_cast<void (*)(const char*)>(print)(mpirun.c_str());

  std::cout << "\nhalayrun starts the ranks:\n";
  if (search.found) {
    std::cout << "    through " << search.found->mpirun << '\n';
  } else {
    std::cout << "    itself, without MPI. " << search.remedy << '\n';
  }
  for (const std::string& problem : search.problems) std::cout << "    " << problem << '\n';
}

int run(const StringList& arguments) {
  // A job runs halayrun again: as each rank's supervisor, as mpirun's remote shell, as a probe, and
  // as each host's daemon if there is no MPI.
  if (arguments.size() > 1) {
    const StringList rest(arguments.begin() + 1, arguments.end());
    if (arguments[0] == "--rank") return supervise_rank(rest);
    if (arguments[0] == "--daemon") return run_daemon();
    if (arguments[0] == "--agent") run_agent(rest);
    if (arguments[0] == "--probe") {
      answer_probe(rest);
      return 0;
    }
  }

  const bool has_caller = !arguments.empty() && arguments[0] == "--call";
  std::optional<Options> options =
      parse_options({arguments.begin() + (has_caller ? 1 : 0), arguments.end()});
  if (!options) return 0;
  options->has_caller = has_caller;
  if (options->check_build) {
    print_build(*options);
    return 0;
  }
  if (detect_job().value_or(Job{}).local_rank.value_or(0) == 0) {
    for (const std::string& note : options->notes) tell_user(note);
  }
  if (options->elastic) return launch_elastic_job(*options);
  if (options->launches) return launch_job(*options);
  if (options->controller == Controller::Direct && !is_in_direct_job())
    throw Failure(kUsage, "--gloo needs -np; without that, halayrun only wraps one rank");
  for (const auto& [name, value] : options->settings) setenv(name.c_str(), value.c_str(), 1);
  if (const auto timeline = options->settings.find("HALAY_TIMELINE");
      timeline != options->settings.end() && timeline->second != "DYNAMIC" &&
      !timeline->second.empty() && launched_rank().value_or(0) == 0) {
    find_program(options->command.front());
    observe_timeline(timeline->second);
  }
  wrap_rank(options->command, options->bind, options->verbose);
}

}  // namespace
}  // namespace halay::launcher

int main(int argc, char** argv) {
  try {
    return halay::launcher::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    halay::launcher::tell_user(error.what());
    return halay::launcher::code_of(error);
  }
}
