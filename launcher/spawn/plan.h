#pragma once

#include "launcher/base/process.h"
#include "launcher/base/strings.h"
#include "launcher/cli/options.h"
#include "support/environment.h"

namespace halay::launcher {

/// All about a job that can be decided without contacting anything.
struct Plan {
  enum class Method { Local, Ssh, Slurm };

  Method method = Method::Local;
  bool has_mpi = true;
  std::vector<Host> hosts;   ///< In the order of the ranks, with as many slots as they get ranks.
  StringList host_of_rank;   ///< As the user spelled it.
  bool moves_ranks = false;  ///< The user's options for mpirun may place ranks otherwise.
  std::string folder;        ///< For the ranks to start in.
  Command ssh;
  Command command;                   ///< mpirun's.
  bool spawner_takes_input = false;  ///< The user has told it where the standard input goes.
  Variables settings;                ///< To set for the spawner. They may be shown.
  Variables variables;               ///< Also to set. They may be secrets.
  OutputOptions output;
};

/// Fills in the method and the hosts. Throws Failure.
void choose_hosts(const Options& options, Plan& plan);

/// ssh with its options. `agent` and `arguments` take the place of Open MPI's variables for them.
Command remote_shell(const Options& options, std::string agent = "", std::string arguments = "");

/// Whether a variable goes to the other hosts. Those that describe this host or this shell do not.
bool is_forwarded(const std::string& name);

/// A line for a shell that runs `command` with the plan's settings.
std::string with_settings(const Plan& plan, const Command& command);

/// A line for each rank, with its host.
std::string describe_ranks(const Plan& plan);

}  // namespace halay::launcher
