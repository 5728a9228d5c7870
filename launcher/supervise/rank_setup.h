#pragma once

#include <string>

#include "launcher/base/process.h"
#include "launcher/channel/uplink.h"
#include "launcher/supervise/supervisor_config.h"

namespace halay::launcher {

/// Gives this process the variables, folder and cores that its rank is to inherit, and checks that
/// `command` can run. Warnings go to `uplink`. Returns the cores for --verbose. Throws Failure.
std::string set_up_rank(const SupervisorConfig& config, const Command& command, bool bind,
                        Uplink& uplink);

}  // namespace halay::launcher
