#pragma once

// The end of MPI in this process. MPI_Finalize waits for all ranks without a limit, and nothing
// tells when the application's call of it has returned. So the ranks first meet in a way that can
// be given up.

#include <vector>

#include "support/clock.h"

namespace halay::mpi {

/// Whether connect() has started MPI, which nobody has finalized. False after a Transport::abort(),
/// since the launcher must then end the job.
bool must_finalize();

void finalize();

/// Whether all ranks have come to call this, within `limit`. True at once unless some runtime has
/// had all of MPI's ranks.
bool meet_to_finalize(Duration limit);

/// Tells the ranks that wait in that meeting that this one is alive and has more to do.
void announce_work();

/// The ranks that have done so since the last call.
std::vector<int> take_working_ranks();

/// Has the thread of an unfinished connect() stop for good. True once
/// it has.
bool halt_start();

/// Makes the MPI_Finalize in progress wait for no other rank. False if this MPI cannot.
bool finalize_alone();

}  // namespace halay::mpi
