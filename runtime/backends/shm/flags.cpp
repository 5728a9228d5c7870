#include "runtime/backends/shm/flags.h"

#include <algorithm>

namespace halay {

void Flags::arrive(Step step, std::uint64_t chunk) const {
  if (!is_tree()) {
    memory_.publish(flag(memory_.rank, step, chunk), chunk + 1);
  } else if (arrives_last(step, chunk)) {
    memory_.publish(flag(0, step, chunk), chunk + 1);
  }
}

// A node has up to kFanIn children of `span` ranks each. The first rank of its second child keeps
// it: that rank is near the others, and keeps no further node.
bool Flags::arrives_last(Step step, std::uint64_t chunk) const {
  const int size = memory_.size();
  for (int span = 1; span < size; span *= kFanIn) {
    const int first = memory_.rank - memory_.rank % (span * kFanIn);
    const int children = std::min((size - first + span - 1) / span, kFanIn);
    if (children == 1) continue;
    Count& arrivals = shared(first + span).node[step].of_slot[chunk % kSlots];
    if (++arrivals % children != 0) return false;
  }
  return true;
}

bool Flags::all_arrived(Step step, std::uint64_t chunk) {
  std::uint64_t& passed = passed_by_all_[step];
  if (passed > chunk) return true;
  if (is_tree()) {
    passed = flag(0, step, chunk);
    return passed > chunk;
  }
  // Reading this rank's own flag would only pull its cache line back from its readers.
  std::uint64_t least = UINT64_MAX;
  for (int peer = 0; peer < memory_.size() && least > chunk; ++peer) {
    if (peer != memory_.rank) least = std::min(least, flag(peer, step, chunk).load());
  }
  if (least > chunk) passed = least;
  return least > chunk;
}

}  // namespace halay
