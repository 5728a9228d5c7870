#pragma once

#include "launcher/base/process.h"
#include "launcher/base/strings.h"

namespace halay::launcher {

/// What mpirun is to call a host. It cannot take an IPv6 address.
std::string name_for_mpirun(const std::string& host);

/// The remote shell to give mpirun: this program, which runs `ssh`. mpirun itself would cut a path
/// or an option at each space and colon.
std::string agent_for_mpirun(const Command& ssh);

/// `halayrun --agent SSH HOST WORDS...`
[[noreturn]] void run_agent(const StringList& arguments);

}  // namespace halay::launcher
