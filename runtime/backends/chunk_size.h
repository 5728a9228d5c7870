#pragma once

#include <halay/settings.h>

#include <cstddef>

namespace halay {

/// The pieces in which CPU batches move.
struct ChunkSizes {
  std::size_t largest = 0;  ///< For an allreduce in shared memory.
  std::size_t copy = 0;     ///< For all else. At most `largest`.

  bool operator==(const ChunkSizes&) const = default;
};

/// What the sizes depend on. It must be the same on all ranks.
struct JobShape {
  int ranks = 1;
  int hosts = 1;
  bool crowded = false;       ///< Some ranks share a core.
  bool skylake_xeon = false;  ///< Every rank is_on_skylake_xeon().
};

/// Cascade Lake and Cooper Lake count too, since they have the same caches.
bool is_on_skylake_xeon();

ChunkSizes choose_chunk_sizes(const Settings& settings, const JobShape& job);

}  // namespace halay
