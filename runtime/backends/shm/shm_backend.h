#pragma once

#include <array>
#include <atomic>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunk_size.h"
#include "runtime/backends/chunks.h"
#include "runtime/ipc/doorbell.h"
#include "runtime/ipc/segment.h"

namespace halay {

/// Collectives through the memory that the ranks of a host share.
///
/// Each rank has a ring of slots, which is its fusion buffer. A chunk goes through these stages,
/// and several chunks are under way at once, across batches too:
///   stage     copy the slices that other ranks will sum into this rank's slot
///   reduce    sum this rank's slice from its tensors and the others' slots, into the next rank's
///   exchange  with several hosts: the first rank of each reduces those slices with the others
///   drain     copy the other ranks' results into the tensors
/// Where it can, one loop stages a chunk, reduces an earlier one and drains a still earlier one.
/// A small chunk is staged whole and every rank sums all of it, which saves one wait. A copy is
/// staged by its source and drained by the others. A scatter stages a row for each other rank,
/// which that rank sums or drains.
class ShmBackend final : public Backend {
 public:
  /// The way to the other hosts. With it, the back end takes only allreduces that are not
  /// elementwise.
  struct Uplink {
    std::unique_ptr<Backend> leaders;  ///< Among the hosts' first ranks; null on the other ranks.
    std::vector<int> host_sizes;
  };

  static std::size_t region_bytes(std::size_t chunk_bytes, int ranks);

  /// `doorbells` are those of the host's ranks, and `rank` is this rank's place among them.
  ShmBackend(std::unique_ptr<Segment> segment, std::vector<Doorbell*> doorbells, int rank,
             std::optional<Uplink> uplink, Reducer reducer, ChunkSizes chunks);

  std::string_view name() const override { return "SHM"; }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return leaders() != nullptr && leaders()->needs_polling(); }

 private:
  static constexpr std::size_t kSlots = 4;

  // A count of chunks, which only its rank writes. Storing it publishes what the rank wrote to its
  // slots and tells that it has done reading; it is sequentially consistent for the Doorbell.
  using Count = std::atomic<std::uint64_t>;

  // At the start of each region.
  struct Counts {
    alignas(64) Count reduced;
    alignas(64) Count exchanged;
    alignas(64) Count drained;
  };

  enum class Way { Sliced, Whole, Copy, Scatter };

  struct InFlight {
    Chunk chunk;
    Way way = Way::Copy;
    Batch exchange;
  };

  bool advance();
  bool can_stage();
  bool can_reduce() const;
  bool can_drain() const;
  void stage(CopyQueue* later);
  void reduce();
  void reduce_rows(Batch& batch, Range range);
  bool exchange();
  void drain(CopyQueue* later);
  void end_stage();
  void end_drain();
  std::size_t chunk_bytes_for(const Batch& batch) const;
  Way way_for(const Chunk& chunk) const;

  Counts& counts(int rank) const;
  Count& staged(int rank, std::uint64_t chunk) const;
  std::byte* data(int rank, std::uint64_t chunk) const;
  std::byte* row(int source, int target, std::uint64_t chunk) const;
  std::byte* result(int rank, std::uint64_t chunk) const;
  // Reading its own counts would only pull their cache lines back from their readers.
  bool others_have_staged(std::uint64_t chunk) const;
  bool others_have_reduced(std::uint64_t chunk) const;
  void publish(Count& count, std::uint64_t chunks) const;
  Backend* leaders() const { return uplink_ ? uplink_->leaders.get() : nullptr; }

  std::unique_ptr<Segment> segment_;
  std::vector<Doorbell*> doorbells_;
  int rank_;
  int size_;
  std::optional<Uplink> uplink_;
  RangeReducer reducer_;
  ChunkSizes chunks_;
  std::size_t slot_bytes_;

  ChunkQueue queue_;
  std::array<CopyQueue, 2> aside_;  // Of stage and of drain. Empty between rounds.
  std::array<InFlight, kSlots> in_flight_;
  std::uint64_t staged_ = 0, reduced_ = 0, sent_up_ = 0, exchanged_ = 0, drained_ = 0;
  std::uint64_t drained_by_all_ = 0;  // As last seen.
};

}  // namespace halay
