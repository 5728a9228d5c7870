#pragma once

#include <array>

#include "runtime/ipc/host_memory.h"

namespace halay {

/// How the ranks of a host tell each other that they have taken a chunk through a step.
///
/// Up to kFanIn ranks each have flags of their own, which the others read. That takes the fewest
/// trips between cores, but N² of them. More ranks count their arrivals in a tree. The last to
/// arrive sets the one flag that all read, and only it rings the doorbells.
///
/// All ranks must arrive at the same steps of the same chunks, in the chunks' order, and none at a
/// chunk before all have drained the one kSlots before it.
class Flags {
 public:
  enum Step { kStaged, kReduced, kDrained };

  static constexpr std::size_t kSlots = 4;
  static constexpr int kFanIn = 8;
  static constexpr std::size_t kTinyBytes = 48;

  /// What it takes at the start of each rank's part of the memory.
  static constexpr std::size_t bytes() { return sizeof(Shared); }

  explicit Flags(HostMemory memory) : memory_(std::move(memory)) {}

  /// Publishes what this rank has written, and tells that it has done reading.
  void arrive(Step step, std::uint64_t chunk) const;

  /// Whether all ranks have arrived. This one must have.
  bool all_arrived(Step step, std::uint64_t chunk);

  /// Whether `rank` has staged the chunk. In a tree, that is known only once all have.
  bool has_staged(int rank, std::uint64_t chunk) const {
    return flag(is_tree() ? 0 : rank, kStaged, chunk) > chunk;
  }

  /// Room for kTinyBytes of a chunk, which reach a reader in the cache line of the flag.
  std::byte* tiny_slot(int rank, std::uint64_t chunk) const {
    return shared(rank).staged[chunk % kSlots].data.data();
  }

  bool is_tree() const { return memory_.size() > kFanIn; }

 private:
  using Count = HostMemory::Count;

  struct alignas(64) Staged {
    Count chunks;
    alignas(16) std::array<std::byte, kTinyBytes> data;
  };

  // For each slot, since some ranks arrive at later chunks while others are still missing.
  struct alignas(64) Arrivals {
    std::array<Count, kSlots> of_slot;
  };

  struct Shared {
    std::array<Staged, kSlots> staged;
    alignas(64) Count reduced;
    alignas(64) Count drained;
    std::array<Arrivals, 3> node;  // By step. Of the tree's node that this rank keeps, if any.
  };

  Shared& shared(int rank) const { return *reinterpret_cast<Shared*>(memory_.region(rank)); }

  // How many chunks `rank` has taken through the step. In a tree, rank 0's stands for all ranks.
  Count& flag(int rank, Step step, std::uint64_t chunk) const {
    if (step == kStaged) return shared(rank).staged[chunk % kSlots].chunks;
    return step == kReduced ? shared(rank).reduced : shared(rank).drained;
  }

  bool arrives_last(Step step, std::uint64_t chunk) const;

  HostMemory memory_;
  std::array<std::uint64_t, 3> passed_by_all_{};  // By step, as last seen.
};

}  // namespace halay
