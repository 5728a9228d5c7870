#pragma once

// For tests and benchmarks that need real NCCL between ranks, on a host with fewer GPUs than ranks.

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <string>

#include "runtime/core/launch_environment.h"

namespace bench {

struct Seat {
  int gpu = -1;  ///< -1 without one.
  bool shared = false;
};

/// Call it first, before any thread starts. NCCL refuses two ranks on one GPU only within a host,
/// so ranks that must share get a host id each, and talk through sockets on loopback. They take
/// turns on the card, which shows whether results are right, but nothing of NCCL's speed.
inline Seat take_seat() {
  using halay::number_in;
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return {};
  const int rank = number_in("OMPI_COMM_WORLD_LOCAL_RANK").value_or(0);
  const int ranks = number_in("OMPI_COMM_WORLD_LOCAL_SIZE").value_or(1);
  if (ranks == number_in("OMPI_COMM_WORLD_SIZE").value_or(1)) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (count >= ranks) return {rank, false};

  setenv("NCCL_HOSTID",
         ("rank-" + std::to_string(number_in("OMPI_COMM_WORLD_RANK").value_or(0))).c_str(), 1);
  setenv("NCCL_NET", "Socket", 1);
  setenv("NCCL_MAX_CTAS", "2", 0);
  for (const char* name : {"NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"}) {
    setenv(name, "1", 1);
  }
  for (const char* name : {"NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_RAS_ENABLE"}) {
    setenv(name, "0", 1);
  }
  return {rank % count, true};
}

}  // namespace bench
