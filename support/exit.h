#pragma once

// For a process whose application is already ending it, by exit(), by an uncaught exception, or by
// an MPI_Finalize that cannot return.

#include <cstdlib>
#include <thread>

#include "support/clock.h"

namespace halay {

/// Skips the remaining exit handlers and destructors.
[[noreturn]] inline void finish_exit(int status) {
  std::_Exit(status);
}

/// Does so after `limit`, in case one of them hangs.
inline void limit_exit(int status, Duration limit) {
  std::thread([status, limit] {
    std::this_thread::sleep_for(limit);
    finish_exit(status);
  }).detach();
}

}  // namespace halay
