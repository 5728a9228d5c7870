#pragma once

// The parts of connect().

#include "runtime/transport/bootstrap.h"
#include "runtime/transport/mpi/job.h"
#include "runtime/transport/mpi/module/calls.h"

namespace halay::mpi {

std::unique_ptr<Bootstrap> make_bootstrap(std::shared_ptr<Communicator> comm);
std::shared_ptr<Transport> make_transport(std::shared_ptr<Communicator> comm, bool spans_hosts);

/// A communicator of these ranks of `parent`, in this order, where the caller is `own`. Only they
/// call it. Throws Mismatch if their lists differ.
std::shared_ptr<Communicator> among(MPI_Comm parent, const std::vector<int>& ranks, int own,
                                    const Awaited& awaited);

}  // namespace halay::mpi
