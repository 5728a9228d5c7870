#pragma once

#include <atomic>
#include <vector>

#include "runtime/ipc/doorbell.h"
#include "runtime/ipc/segment.h"

namespace halay {

/// A back end's part of a segment: a region for each rank of the host, and the ranks' doorbells.
struct HostMemory {
  /// A count of chunks, which only its rank writes. Storing it publishes what the rank wrote, and
  /// tells that it has done reading. It is sequentially consistent for the Doorbell.
  using Count = std::atomic<std::uint64_t>;

  std::shared_ptr<Segment> segment;
  std::size_t offset;                ///< Of the part, in each of the segment's regions.
  std::vector<Doorbell*> doorbells;  ///< Ranks count within the host here.
  int rank;

  int size() const { return static_cast<int>(doorbells.size()); }
  std::byte* region(int of) const { return segment->region(of) + offset; }

  /// Stores one of this rank's counts, and wakes the others.
  void publish(Count& count, std::uint64_t chunks) const {
    count = chunks;
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank) doorbells[peer]->ring();
    }
  }

  /// Whether `count_of(peer)` has passed `chunk` for every other rank. Reading this rank's own
  /// count would only pull its cache line back from its readers.
  bool others_have_passed(std::uint64_t chunk, const auto& count_of) const {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank && count_of(peer) <= chunk) return false;
    }
    return true;
  }
};

}  // namespace halay
