#pragma once

#include "launcher/cli/options.h"

namespace halay::launcher {

/// Runs the job through mpirun, or only describes it. If it fails, throws Failure with the first
/// failing rank's exit code, which is 128 + N after signal N. After Ctrl-C or another signal to
/// end, it ends the ranks and then dies of that signal.
void launch_job(const Options& options);

}  // namespace halay::launcher
