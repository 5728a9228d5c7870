#pragma once

// What halay-bench can print. All ranks must call each.

#include <halay/types.h>

#include <string>
#include <vector>

#include "benchmarks/workloads.h"

namespace bench {

struct SweepOptions {
  std::vector<halay::Collective> collectives;
  std::vector<halay::DataType> dtypes;
  std::vector<std::size_t> sizes;
  double seconds;  ///< About how long each line takes.
  bool json = false;
  bool without_mpi = false;
  bool shared = false;  ///< Also times Halay on tensors in shared memory.
  std::string svg{};    ///< Unless empty, rank 0 draws the first dtype in this file.
  std::vector<std::string> also_draw{};  ///< Files with the figures of other libraries.
};

/// Time and bandwidths of each collective, dtype and size, beside bare MPI and memcpy.
void sweep(const SweepOptions& options);

/// The figures that the peers are compared on.
void suite(const std::vector<Workload>& workloads, bool json);

/// What the runtime costs beyond moving bytes: in time, processor time and memory.
void costs(const std::vector<Workload>& workloads, int most_repeats);

/// The default settings against the best of a sweep.
void tuning(const std::vector<Workload>& workloads);

}  // namespace bench
