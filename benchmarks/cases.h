#pragma once

#include <halay/types.h>

#include <vector>

#include "benchmarks/timing.h"

namespace bench {

/// One line of the sweep: a collective on tensors whose values differ by rank and by position.
struct Case {
  std::size_t bytes;  ///< Of the largest tensor.
  Step reset;         ///< Gives the tensors their first values again.
  Step with_halay;
  Step with_mpi;  ///< Empty where MPI cannot do it.
  Step copy;      ///< One memcpy of `bytes`.
  Step check;     ///< Throws unless the last collective has left the right result.
};

/// Where the input of a collective lies.
enum class Memory : std::uint8_t { Ordinary, Shared };

/// The dtypes that LibTorch can also compute with, which the checks need.
std::vector<halay::DataType> sweepable_dtypes();

/// The root is rank 0, and a send goes from it to the last rank. A world of one has no send.
std::vector<halay::Collective> sweepable_collectives();

/// `bytes` is rounded up to whole elements and, where ranks get shares, to equally many for each.
/// A barrier ignores it.
Case make_case(halay::Collective collective, halay::DataType dtype, std::size_t bytes,
               Memory memory = Memory::Ordinary);

}  // namespace bench
