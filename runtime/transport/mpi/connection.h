#pragma once

#include "runtime/transport/bootstrap.h"
#include "runtime/transport/mpi/calls.h"

namespace halay::mpi {

std::unique_ptr<Bootstrap> make_bootstrap(std::shared_ptr<Communicator> comm);

/// `on_abort` runs in Transport::abort().
std::shared_ptr<Transport> make_transport(std::shared_ptr<Communicator> comm, void (*on_abort)());

}  // namespace halay::mpi
