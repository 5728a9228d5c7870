#pragma once

// halayrun's side of the daemons, for fixed jobs and elastic ones.

#include <memory>
#include <string>

#include "launcher/hosts/probe.h"
#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// Throws Failure.
Plan plan_without_mpi(const Options& options);

Login login_for(const Plan& plan);

Command supervisor_command(const Options& options);

/// The daemon of this host, which waits for its first order. Throws Failure.
std::unique_ptr<CapturedProcess> start_local_daemon(const std::string& host);

/// For HostOrder::variables. A daemon that ssh has started `lacks_environment`.
StringList variables_for_daemon(const SupervisorConfig& config, bool lacks_environment);

SpawnerMessage read_daemons_line(const std::string& host, const std::string& line);

}  // namespace halay::launcher
