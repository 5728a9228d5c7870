#pragma once

#include "launcher/base/strings.h"

namespace halay::launcher {

/// `halayrun --rank [--no-bind] ENCODED_WORDS...`, which the spawner runs for each rank. It starts
/// the program as its child, and passes its output and its fate on to the halayrun that launched
/// the job. Returns the code to exit with.
int supervise_rank(const StringList& arguments);

}  // namespace halay::launcher
