#pragma once

// What libhalay_bench_mpi.so offers to bare_mpi.cpp. It links neither MPI nor the runtime.

#include <halay/types.h>

namespace bench::mpi {

/// A buffer's size.
struct Extent {
  halay::DataType dtype;
  int bytes;
  int count;
};

struct Calls {
  bool (*can_sum)(halay::DataType dtype);
  void (*barrier)();
  void (*run)(halay::Collective collective, const Extent& extent, const void* input, void* output);
};

/// Call it only while MPI runs.
extern "C" [[gnu::visibility("default")]] const Calls* halay_bench_mpi_calls();

}  // namespace bench::mpi
