#pragma once

#include <halay/settings.h>

#include <cstddef>

namespace halay {

/// What the size depends on. It must be the same on all ranks.
struct JobShape {
  int ranks = 1;
  int hosts = 1;
  bool crowded = false;  ///< Some ranks share a core.
};

/// The size of the pieces in which CPU batches move.
std::size_t choose_chunk_bytes(const Settings& settings, const JobShape& job);

}  // namespace halay
