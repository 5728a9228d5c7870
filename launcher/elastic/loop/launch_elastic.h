#pragma once

#include "launcher/cli/options.h"

namespace halay::launcher {

/// As launch_job(), for options that ask for an elastic job.
int launch_elastic_job(const Options& options);

}  // namespace halay::launcher
