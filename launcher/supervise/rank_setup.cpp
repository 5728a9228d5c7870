#include "launcher/supervise/rank_setup.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/hosts/network.h"
#include "launcher/placement/binding.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// So that a script finds them under one name, whatever has started the supervisors.
void publish_place(const Job& job) {
  for (const auto& [name, number] : {std::pair{kRankVariable, launched_rank()},
                                     {kSizeVariable, job.size},
                                     {kLocalRankVariable, job.local_rank},
                                     {kLocalSizeVariable, job.local_size}}) {
    if (number) setenv(name, std::to_string(*number).c_str(), 1);
  }
}

}  // namespace

std::string set_up_rank(const SupervisorConfig& config, const Command& command, bool bind,
                        Uplink& uplink) {
  if (config.version != HALAY_VERSION) {
    throw Failure(EXIT_FAILURE,
                  concat("that host has Halay ", HALAY_VERSION, ", and this host has ",
                         config.version, ". Install one version everywhere."));
  }
  unsetenv(SupervisorConfig::kVariable);
  set_variables(config.variables, /*overwrite=*/true);
  set_variables(config.defaults, /*overwrite=*/false);
  const Job job = detect_job().value_or(Job{});
  publish_place(job);
  if (chdir(config.folder.c_str()) != 0 && job.local_rank == 0) {
    uplink.send(
        {"note", concat("its host has no folder ", quote(config.folder), " (", system_reason(),
                        "), so the ranks there start in the home folder.")});
  }
  use_network(config.network, /*has_mpi=*/!job.is_direct);
  find_program(command.front());
  const Binding binding = bind_rank(bind);
  if (!binding.warning.empty()) uplink.send({"note", binding.warning});
  return binding.description;
}

}  // namespace halay::launcher
