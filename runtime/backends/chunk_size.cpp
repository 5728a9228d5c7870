#include "runtime/backends/chunk_size.h"

#include <algorithm>

#include "runtime/backends/chunks.h"

namespace halay {

bool is_on_skylake_xeon() {
#ifdef __x86_64__
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

// A slice of 32 KiB for each rank is fastest in shared memory, where the slots and the tensor then
// share a core's cache. Ranks that take turns on a core do better with fewer, longer turns, and
// messages between hosts should not be short either.
ChunkSizes choose_chunk_sizes(const Settings& settings, const JobShape& job) {
  constexpr std::size_t kSlice = std::size_t{32} << 10, kUsual = std::size_t{256} << 10;
  const auto both = [](std::size_t bytes) { return ChunkSizes{bytes, bytes}; };
  if (settings.chunk_bytes != 0) return both(std::max(settings.chunk_bytes, kCutBytes));
  if (settings.cpu_operations != CpuOperations::Shm || job.hosts > 1) {
    return both(std::clamp(kSlice * job.hosts, kUsual, 4 * kUsual));
  }
  if (job.crowded) return both(kUsual);
  const std::size_t cached = std::min(kSlice * job.ranks, kUsual);
  // There a large sum is faster in long chunks, but a copy of up to 1 MiB is slower.
  // It is measured on 2 ranks, and kept from large jobs, which have less /dev/shm to spare.
  if (job.skylake_xeon && job.ranks <= 4) return {2 * kUsual, cached};
  return both(cached);
}

}  // namespace halay
