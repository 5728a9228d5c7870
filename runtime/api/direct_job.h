#pragma once

// A job that halayrun has started without MPI. Its ranks meet through a store that halayrun keeps.

#include <halay/runtime.h>

#include "runtime/transport/bootstrap.h"

namespace halay::direct {

/// Connects this rank to `members`, who must all call it. `settings` limit the wait. A call that
/// throws leaves nothing behind. Only one may run at a time.
JobConnection connect(const Members& members, const Settings& settings);

/// Whether connect() has succeeded in this process.
bool has_joined();

/// For when no engine takes ops any more. Tells halayrun that this rank has left in
/// order, unless it has had to close its connections early since its last start.
void leave();

}  // namespace halay::direct
