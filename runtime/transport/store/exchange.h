#pragma once

#include <halay/store.h>

#include <string>
#include <vector>

#include "runtime/transport/start_wait.h"

namespace halay::store {

/// An allgather through the store: every rank's bytes, by rank. It uses size + 1 keys that start
/// with `round`, and takes nothing that an earlier exchange has left there for its own. Throws
/// InvalidArgument if ranks differ in their size, Aborted if the store fails, and what `wait`
/// throws.
std::vector<std::string> exchange(const Rendezvous& rendezvous, const std::string& round,
                                  const std::string& bytes, StartWait& wait);

}  // namespace halay::store
