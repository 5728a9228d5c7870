#pragma once

// The parts of connect().

#include "runtime/transport/bootstrap.h"
#include "runtime/transport/mpi/calls.h"
#include "runtime/transport/mpi/job.h"

namespace halay::mpi {

std::unique_ptr<Bootstrap> make_bootstrap(std::shared_ptr<Communicator> comm);
std::shared_ptr<Transport> make_transport(std::shared_ptr<Communicator> comm);

/// A communicator of these ranks of `parent`, in this order, where the caller is `own`. Only they
/// call it. Throws Mismatch if their lists differ.
std::shared_ptr<Communicator> among(MPI_Comm parent, const std::vector<int>& ranks, int own,
                                    const Awaited& awaited);

// For finalize.h.

void set_must_finalize(bool must);

/// All of `ranks` must call it.
void prepare_final_meeting(const Communicator& ranks);

/// Only the first call counts.
void call_at_finalize(void (*function)());

}  // namespace halay::mpi
