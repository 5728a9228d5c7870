#pragma once

#include "runtime/backends/chunks.h"

namespace halay {

/// How a range of a batch's lanes goes through shared memory. It is the same on all ranks, except
/// for `exceeds_cache`.
struct ShmPlan {
  enum class Algorithm {
    ReduceSlices,  ///< Each rank sums one slice, and copies the others' sums.
    ReduceWhole,   ///< Each rank sums everything, which saves one wait.
    ReduceRows,    ///< Each rank sums its own lane.
    CopyRows,      ///< Each rank copies what the others have for it.
    CopyLanes,     ///< Each rank copies all that the sources have.
  };

  /// About how many chunks the batch fills.
  static std::size_t chunks(const Batch& batch, std::size_t chunk_bytes, int ranks);

  static ShmPlan of(const Batch& batch, Range range, std::size_t chunk_bytes, int rank, int ranks);

  Algorithm algorithm = Algorithm::CopyLanes;
  Range range;
  /// With ReduceSlices, rank r sums the r-th run of this many bytes, if there is one, and each
  /// chunk has a piece of every run. So a core reads long runs, which it can prefetch. With the
  /// others, it is the range's size.
  std::size_t run_bytes = 0;
  std::size_t step_bytes = 0;  ///< How much of a run a chunk has.
  bool exceeds_cache = false;  ///< This rank's tensors are too large to stay there.
};

}  // namespace halay
