#include "launcher/job/launch.h"

#include <halay/settings.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "launcher/hosts/network.h"
#include "launcher/job/preparation.h"
#include "launcher/job/running_job.h"
#include "launcher/job/spawner_choice.h"
#include "runtime/core/resources.h"

namespace halay::launcher {
namespace {

Limits limits_of(const Options& options, const Settings& settings, const Plan& plan) {
  if (settings.stall_check_disable) return {.start = options.start_timeout};
  const bool is_local = plan.method == Plan::Method::Local;
  return {options.start_timeout,
          {is_local ? Duration(0) : std::chrono::ceil<Duration>(settings.lost_host_time)},
          std::chrono::ceil<Duration>(settings.stall_check_time),
          std::chrono::ceil<Duration>(settings.stall_shutdown_time)};
}

void require_resources(const Spawner& spawner) {
  const Plan& plan = spawner.plan();
  const int for_each_rank = plan.output.folder.empty() ? 1 : 3;
  auto problem = spawner.find_shortage(/*after_failure=*/false);
  if (!problem)
    problem = lack_of_descriptors(16 + for_each_rank * static_cast<int>(plan.host_of_rank.size()));
  if (problem) throw Failure(EXIT_FAILURE, *problem);
}

}  // namespace

int launch_job(const Options& options) {
  const long open_files = tidy_inheritance();
  if (const auto problem = lack_of_descriptors(16)) throw Failure(EXIT_FAILURE, *problem);
  const std::unique_ptr<Spawner> spawner = choose_spawner(options);
  const Plan& plan = spawner->plan();
  for (const Variables* variables : {&plan.settings, &plan.variables}) {
    for (const auto& [name, value] : *variables) setenv(name.c_str(), value.c_str(), 1);
  }
  if (options.has_caller && plan.spawner_takes_input)
    throw Failure(kUsage,
                  "halay.run() needs the ranks' standard input; leave out mpirun's --stdin");
  const Settings settings = read_settings();
  if (options.dry_run) {
    std::cout << describe_ranks(plan) << spawner->describe() << '\n';
    return EXIT_SUCCESS;
  }
  if (std::ranges::any_of(plan.hosts, is_this_host, &Host::name) &&
      plan.folder == std::filesystem::current_path())
    find_program(options.command.front());
  require_resources(*spawner);
  const StringList network = spawner->check_hosts(options.interfaces, options.start_timeout);
  if (options.verbose && !network.empty()) tell_user("the hosts talk on " + join(network, ", "));
  if (options.verbose) tell_user(spawner->describe());

  const Limits limits = limits_of(options, settings, plan);
  Hub hub(static_cast<int>(plan.host_of_rank.size()), plan.method != Plan::Method::Local);
  RunningJob job(
      *spawner, hub,
      Monitor(plan.host_of_rank, limits, options.verbose, plan.moves_ranks, plan.has_mpi),
      options.grace_period, settings.timeline, options.has_caller);
  setenv(kTerminalVariable, isatty(STDOUT_FILENO) != 0 ? "1" : "0", 1);
  spawner->start({.version = HALAY_VERSION,
                  .ticket = ticket_of(hub),
                  .folder = plan.folder,
                  .network = network,
                  .liveness = limits.liveness,
                  .start_timeout = options.start_timeout,
                  .grace_period = options.grace_period,
                  .window = Relay::window_for(plan.host_of_rank.size()),
                  .open_files = open_files,
                  .sends_input = !plan.spawner_takes_input,
                  .has_caller = options.has_caller,
                  .variables = {},
                  .defaults = {}});
  return job.run();
}

}  // namespace halay::launcher
