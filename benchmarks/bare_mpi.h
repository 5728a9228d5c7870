#pragma once

// MPI's own blocking collectives on MPI_COMM_WORLD, to measure against.

#include <halay/types.h>

namespace bench::mpi {

/// False in a world of one that no launcher started.
bool is_running();

/// MPI has no sum of 16-bit floats, and its counts end at 2^31.
bool can_run(halay::Collective collective, halay::DataType dtype, std::size_t bytes);

void barrier();
void sum(void* data, std::size_t bytes, halay::DataType dtype);
void broadcast(void* data, std::size_t bytes, int root);
void allgather(const void* own, std::size_t own_bytes, void* all);

}  // namespace bench::mpi
