#pragma once

// For test programs that run as the ranks of a job.

#include <string>

namespace halay::test {

/// What HALAY_TEST_BACKEND asks for: "shm", "mpi", "hosts" (shared memory within pretended hosts
/// and MPI between them) or "nccl".
std::string backend_under_test();

/// Whether NCCL is built and this machine has a GPU for each rank.
bool has_gpus();

/// Makes this rank's GPU current, and returns its index.
int select_gpu();

}  // namespace halay::test
