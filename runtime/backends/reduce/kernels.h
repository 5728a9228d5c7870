#pragma once

#include "runtime/core/reduction.h"

namespace halay {

struct SideCopy {
  std::byte* to;
  const std::byte* from;
};

/// The operands of one call of a kernel. No pointer need be aligned.
struct Operands {
  const std::byte* const* sources = nullptr;  ///< Combined in this order, for every element.
  int source_count = 0;
  const int* weights = nullptr;  ///< If set, a further factor for each source. Floats only.
  std::byte* output = nullptr;   ///< May be one of the sources.
  std::byte* copy = nullptr;     ///< If set, gets the result too.
  std::size_t bytes = 0;
  /// Unrelated copies of as many bytes, made in the same loop. A core that waits for main memory
  /// and for another core at once is up to a quarter faster than one that waits for each in turn.
  const SideCopy* side_copies = nullptr;
  int side_copy_count = 0;
};

using Kernel = void (*)(const Reduction&, const Operands&);
using CopyKernel = void (*)(std::byte*, const std::byte*, std::size_t);

// kernels.cpp is compiled once for each of these, with that instruction set's flags.
namespace baseline {
void reduce(const Reduction& reduction, const Operands& operands);
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);
}  // namespace baseline
namespace avx2 {
void reduce(const Reduction& reduction, const Operands& operands);
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);
}  // namespace avx2
namespace avx512 {
void reduce(const Reduction& reduction, const Operands& operands);
void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes);
}  // namespace avx512

}  // namespace halay
