#pragma once

#include "launcher/command.h"

namespace halay::launcher {

/// Runs `ranks` copies of `command` on this host through mpirun, each wrapped by this program.
/// Returns the first failing rank's exit code, 128 + N for a rank that signal N ended, or 0. After
/// Ctrl-C or another signal to end, it ends the ranks and then dies of that signal.
int launch_job(int ranks, const Command& command, bool bind);

}  // namespace halay::launcher
