#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/transport/bootstrap.h"

namespace halay {

/// How far the threads of a rank can share a batch in shared memory.
struct Striping {
  static constexpr int kMostStripes = 8;

  int stripes = 1;  ///< The same on all ranks of the host.
  int cores = 1;    ///< A rank with more compute threads than this does not use them.
};

/// The stripes that suit a rank with that many cores. One stripe takes `host_bytes` of /dev/shm on
/// all ranks together, where `free_bytes` are left.
int stripes_for(double cores, std::size_t host_bytes, std::uintmax_t free_bytes);

/// The fewest stripes that suit any rank. All ranks of `host` must call it.
Striping agree_on_striping(Bootstrap& host, double cores, std::size_t region_bytes);

}  // namespace halay
