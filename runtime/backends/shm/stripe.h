#pragma once

#include <array>
#include <deque>
#include <optional>

#include "runtime/backends/backend.h"
#include "runtime/backends/shm/flags.h"
#include "runtime/backends/shm/plan.h"

namespace halay {

/// A ring of slots on each rank of a host, through which ranges of batches go in chunks. The slots
/// are the fusion buffer. One thread at a time may use a stripe, and stripes share nothing.
///
/// A chunk goes through three steps, and several chunks are under way at once, across batches too:
///   stage   copy what the other ranks need into slots
///   take    sum or copy what they have staged for this rank
///   drain   after a sum in slices, copy the other ranks' sums into the tensors
/// Beyond the cache, one loop stages a chunk, sums an earlier one and drains a still earlier one.
///
/// What only one rank needs is staged in that rank's slot, which has a row for each other rank. So
/// a rank sums from its own memory node. What all need is staged in the slot of its source.
class alignas(64) Stripe {
 public:
  static std::size_t region_bytes(std::size_t chunk_bytes, int ranks);

  Stripe(HostMemory memory, Reducer reducer, std::size_t chunk_bytes);

  /// Queues that range of the batch's lanes. All ranks queue the same ranges in the same order.
  void push(Batch& batch, Range range);

  /// How many ranges have been queued, and how many of those have finished, in their order.
  std::uint64_t pushed() const { return pushed_; }
  std::uint64_t finished() const { return finished_; }

  bool can_advance() { return can_stage() || can_take() || can_drain(); }

  /// Takes each step that it can, for one chunk. False if it could take none. Unless it `records`,
  /// it writes neither to the timeline nor to a Batch.
  bool advance(bool records);

 private:
  using Algorithm = ShmPlan::Algorithm;

  struct Part {
    Batch* batch = nullptr;
    ShmPlan plan;
  };

  struct InFlight : Part {
    std::uint64_t number = 0;
    std::size_t offset = 0;  // In each of the plan's runs.
    std::size_t bytes = 0;   // Of each.

    bool is_last() const { return offset + bytes == plan.run_bytes; }
    bool is_sliced() const { return plan.algorithm == Algorithm::ReduceSlices; }
    Range range(int run = 0) const;
  };

  InFlight& in_flight(std::uint64_t chunk) { return in_flight_[chunk % Flags::kSlots]; }
  std::optional<Phase> phase(std::string_view name, const InFlight& chunk, bool shown = true) const;

  bool can_stage();
  bool can_take();
  bool can_drain();
  void stage(CopyQueue* later);
  void end_stage();
  void take();
  void reduce(const InFlight& chunk);
  void copy_out(const InFlight& chunk) const;
  void drain(CopyQueue* later);
  void end_drain();
  void write_outputs(const InFlight& chunk, const Lane& lane, const std::byte* staged) const;

  std::byte* slot(int rank, const InFlight& chunk) const;
  std::byte* whole(int source, const InFlight& chunk) const;
  std::byte* row(int source, int target, const InFlight& chunk) const;
  std::byte* sum(int rank, const InFlight& chunk) const;

  HostMemory memory_;
  int rank_;
  int size_;
  Flags flags_;
  Reducer kernels_;
  RangeReducer reducer_;
  std::size_t chunk_bytes_;
  std::size_t slot_bytes_;

  std::deque<Part> queue_;
  std::size_t next_offset_ = 0;     // Of the first part's next chunk.
  std::array<CopyQueue, 2> aside_;  // Of stage and of drain. Empty between rounds.
  std::array<InFlight, Flags::kSlots> in_flight_;
  std::uint64_t staged_ = 0, taken_ = 0, drained_ = 0;  // Chunks.
  std::uint64_t pushed_ = 0, finished_ = 0;             // Parts.
  bool records_ = false;                                // In this round.
};

}  // namespace halay
