#include "runtime/backends/chunk_size.h"

#include <algorithm>

#include "runtime/backends/chunks.h"

namespace halay {

// A slice of 32 KiB for each rank is fastest in shared memory, where the slots and the tensor then
// share a core's cache. Ranks that take turns on a core do better with fewer, longer turns, and
// messages between hosts should not be short either.
std::size_t choose_chunk_bytes(const Settings& settings, const JobShape& job) {
  constexpr std::size_t kSlice = std::size_t{32} << 10, kUsual = std::size_t{256} << 10;
  if (settings.chunk_bytes != 0) return std::max(settings.chunk_bytes, kCutBytes);
  if (settings.cpu_operations != CpuOperations::Shm || job.hosts > 1) {
    return std::clamp(kSlice * job.ranks, kUsual, 8 * kUsual);
  }
  return job.crowded ? kUsual : std::min(kSlice * job.ranks, kUsual);
}

}  // namespace halay
