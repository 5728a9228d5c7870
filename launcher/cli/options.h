#pragma once

#include "launcher/base/process.h"
#include "launcher/base/strings.h"
#include "launcher/cli/elastic_options.h"
#include "launcher/cli/horovod_flags.h"
#include "launcher/hosts/host_list.h"
#include "support/environment.h"

namespace halay::launcher {

/// How the ranks' output is shown.
struct OutputOptions {
  bool tags = true;
  bool timestamps = false;
  std::string folder;  ///< For a copy of each rank's, if not empty.
};

struct Options {
  Command command;
  bool launches = false;    ///< False if halayrun only wraps one rank.
  bool has_caller = false;  ///< See launcher/job/caller_link.h.
  int ranks = 0;            ///< 0 for one in each slot.
  std::vector<Host> hosts;  ///< Empty unless given.
  Variables settings;       ///< From the flags and the config file.
  StringList notes;         ///< For the user, about options that have no effect.

  /// If it is set, `ranks` is above 0 and the controller is Direct.
  std::optional<ElasticOptions> elastic;

  Controller controller = Controller::Any;
  bool bind = true;
  bool verbose = false;
  bool dry_run = false;
  bool check_build = false;
  OutputOptions output;

  StringList ssh_options;
  StringList interfaces;
  std::string mpi_args;
  std::string binding_args;
  Duration start_timeout = std::chrono::seconds(30);
  Duration grace_period = std::chrono::seconds(30);
};

/// Parses the command line, and the hostfile and config file that it names. After --help or
/// --version, it prints the answer and returns nothing. Throws Failure.
std::optional<Options> parse_options(const StringList& arguments);

}  // namespace halay::launcher
