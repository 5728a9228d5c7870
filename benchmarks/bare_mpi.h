#pragma once

// MPI's own blocking collectives on MPI_COMM_WORLD, to measure against.

#include <halay/types.h>

namespace bench::mpi {

/// False in a job without MPI, which may call only can_run() besides.
bool is_running();

/// MPI has no sum of 16-bit floats, and its counts end at 2^31.
bool can_run(halay::Collective collective, halay::DataType dtype, std::size_t bytes);

void barrier();
void sum(void* data, std::size_t bytes, halay::DataType dtype);

/// Runs a collective as the sweep does. The root is rank 0, and a send goes from it to the last
/// rank. `bytes` are those of the largest buffer. An allreduce, a reduce, a broadcast and a send
/// work in place, on `output`.
void run(halay::Collective collective, halay::DataType dtype, const void* input, void* output,
         std::size_t bytes);

}  // namespace bench::mpi
