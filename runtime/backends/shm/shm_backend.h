#pragma once

#include <array>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/ipc/host_memory.h"

namespace halay {

/// Collectives through the memory that the ranks of a host share.
///
/// Each rank has a ring of slots, which is its fusion buffer. A chunk goes through these stages,
/// and several chunks are under way at once, across batches too:
///   stage     copy the slices that other ranks will sum into this rank's slot
///   reduce    sum this rank's slice from its tensors and the others' slots, into the next rank's
///   drain     copy the other ranks' results into the tensors
/// Where it can, one loop stages a chunk, reduces an earlier one and drains a still earlier one.
/// A small chunk is staged whole and every rank sums all of it, which saves one wait. A copy is
/// staged by its source and drained by the others. A scatter stages a row for each other rank,
/// which that rank sums or drains.
class ShmBackend final : public Backend {
 public:
  static std::size_t region_bytes(std::size_t chunk_bytes, int ranks);

  /// `scatter_phase` is the timeline's name for the sums of a reducescatter.
  ShmBackend(HostMemory memory, Reducer reducer, std::size_t chunk_bytes,
             std::string_view scatter_phase = "SHM_REDUCESCATTER");

  std::string_view name() const override { return "SHM"; }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return false; }

 private:
  static constexpr std::size_t kSlots = 4;

  using Count = HostMemory::Count;

  // At the start of each region.
  struct Counts {
    alignas(64) Count reduced;
    alignas(64) Count drained;
  };

  enum class Algorithm { ReduceSlices, ReduceWhole, ReduceRows, CopyRows, CopyLanes };

  struct InFlight {
    Chunk chunk;
    Algorithm algorithm = Algorithm::CopyLanes;
  };

  bool advance();
  bool can_stage();
  bool can_reduce() const;
  bool can_drain() const;
  void stage(CopyQueue* later);
  void reduce();
  void drain(CopyQueue* later);
  void end_stage();
  void end_drain();
  Algorithm algorithm_for(const Chunk& chunk) const;

  Counts& counts(int rank) const;
  Count& staged(int rank, std::uint64_t chunk) const;
  std::byte* data(int rank, std::uint64_t chunk) const;
  std::byte* row(int source, int target, std::uint64_t chunk) const;
  std::byte* result(int rank, std::uint64_t chunk) const;

  HostMemory memory_;
  int rank_;
  int size_;
  RangeReducer reducer_;
  std::size_t chunk_bytes_;
  std::size_t slot_bytes_;
  std::string_view scatter_phase_;

  ChunkQueue queue_;
  std::array<CopyQueue, 2> aside_;  // Of stage and of drain. Empty between rounds.
  std::array<InFlight, kSlots> in_flight_;
  std::uint64_t staged_ = 0, reduced_ = 0, drained_ = 0;
  std::uint64_t drained_by_all_ = 0;  // As last seen.
};

}  // namespace halay
