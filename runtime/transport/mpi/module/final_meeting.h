#pragma once

// What finalize.h offers, on the module's side.

#include <atomic>
#include <vector>

#include "runtime/transport/mpi/module/calls.h"

namespace halay::mpi::final_meeting {

/// Whether Halay has started MPI, and may still finalize it.
inline std::atomic<bool> must_finalize = false;

/// All of `ranks` must call it.
void prepare(const Communicator& ranks);

/// Only the first call counts.
void call_at_finalize(void (*function)());

bool attend(Duration limit);
void announce_work();
std::vector<int> take_working_ranks();

}  // namespace halay::mpi::final_meeting
