#pragma once

#include "launcher/cli/options.h"

namespace halay::launcher {

/// Runs the job, or only describes it. Returns the first failing rank's exit code, which is 128 + N
/// after signal N. After Ctrl-C or another signal to end, it ends the ranks and then dies of that
/// signal. Throws Failure if nothing could be started.
int launch_job(const Options& options);

}  // namespace halay::launcher
