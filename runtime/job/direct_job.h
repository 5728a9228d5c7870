#pragma once

// A job that halayrun has started without MPI. Its ranks meet through a store that halayrun keeps.

#include <halay/runtime.h>

#include "runtime/transport/bootstrap.h"

namespace halay::direct {

/// Connects this rank to `members`, who must all call it. `settings` limit the wait. A call that
/// throws leaves nothing behind. Only one may run at a time.
JobConnection connect(const Members& members, const Settings& settings);

/// The keys of halayrun's store that start with `prefix`.
std::shared_ptr<KeyValueStore> open_store(std::string prefix);

/// For an elastic worker, which connects by itself.
void note_joined();

/// Whether connect() has succeeded in this process, or note_joined() has been called.
bool has_joined();

/// For when no engine takes ops any more. Tells halayrun that this rank has left in
/// order, unless it has had to close its connections early since its last start.
void leave();

}  // namespace halay::direct
