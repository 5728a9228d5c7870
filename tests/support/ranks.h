#pragma once

// For test programs that run as the ranks of a job.

#include <string>

namespace halay::test {

/// What HALAY_TEST_BACKEND asks for: "shm", "mpi", "hosts" (shared memory within pretended hosts
/// and MPI between them), "nccl", or "pinned" (GPU tensors through the host's memory).
std::string backend_under_test();

/// For "hosts". They differ in size, and their ranks are not next to each other.
std::string pretended_host(int rank);

/// Whether the back end is "nccl" or "pinned".
bool uses_gpu();

}  // namespace halay::test
