#include "runtime/backends/chunk_size.h"

#include <algorithm>

#include "runtime/backends/chunks.h"

namespace halay {

// Slots of 64 KiB for each rank are fastest in shared memory. Ranks that take turns on a
// core do better with fewer, longer turns, and messages between hosts should not be short either.
// A chunk has a slice for each rank, so on a large host it grows to keep those at a page.
std::size_t choose_chunk_bytes(const Settings& settings, const JobShape& job) {
  constexpr std::size_t kPage = 4096, kMessage = std::size_t{32} << 10;
  constexpr std::size_t kSlice = std::size_t{64} << 10, kUsual = std::size_t{256} << 10;
  if (settings.chunk_bytes != 0) return std::max(settings.chunk_bytes, kCutBytes);
  if (settings.cpu_operations != CpuOperations::Shm || job.hosts > 1) {
    return std::clamp(kMessage * job.ranks, kUsual, 8 * kUsual);
  }
  const std::size_t most = std::clamp(kPage * job.ranks, kUsual, 4 * kUsual);
  return job.crowded ? most : std::min(kSlice * job.ranks, most);
}

}  // namespace halay
