#pragma once

#include <array>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/transport/mpi/communicator.h"

namespace halay {

/// Collectives over MPI, several chunks at a time.
///
/// A reduction is a direct reduce-scatter and then an allgather: rank i gets everybody's slice i,
/// combines them in rank order and sends the result to all. So each rank sends 2(N-1)/N of the
/// data, and no sum depends on an element's position. A long broadcast is passed around a ring,
/// which crosses each link once. A scatter sends each lane straight to its rank. MPI only ever sees
/// this class's own buffers, so after a failure a late message cannot reach a tensor.
class NetBackend final : public Backend {
 public:
  /// `ring` lists the ranks so that those of a host are next to each other. Empty for their order.
  NetBackend(mpi::Communicator comm, const std::vector<int>& ring, Reducer reducer,
             std::size_t chunk_bytes);

  std::string_view name() const override { return "MPI"; }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return finished_ != posted_; }

 private:
  static constexpr std::size_t kSlots = 4;

  struct Slot {
    Chunk chunk;
    std::vector<std::byte> sent;      // This rank's packed chunk.
    std::vector<std::byte> received;  // The other ranks' copies of this rank's slice.
    std::vector<std::byte> result;
    std::vector<MPI_Request> inputs;  // What the reduction or the passing on waits for.
    std::vector<MPI_Request> rest;
    std::vector<int> counts, offsets;  // Of each source's part in `result`, in a batch that copies.
  };

  void post_reduction(Slot& slot);
  void post_copy(Slot& slot);
  void post_scatter(Slot& slot);
  void take_scattered(Slot& slot);
  void reduce(Slot& slot, const Reduction& reduction);
  bool is_passed_on(const Batch& batch) const;
  bool is_checkpoint(const Slot& slot) const;
  void pass_on(Slot& slot);
  void unpack_results(Slot& slot);

  void send(const std::byte* data, std::size_t bytes, int to, int tag, Slot& slot);
  void receive(std::byte* data, std::size_t bytes, int from, int tag,
               std::vector<MPI_Request>& requests);

  mpi::Communicator comm_;
  int previous_, next_;  // In the ring.
  RangeReducer reducer_;
  std::size_t chunk_bytes_;
  ChunkQueue queue_;
  std::array<Slot, kSlots> slots_;
  std::uint64_t posted_ = 0, reduced_ = 0, finished_ = 0;  // Chunks.
};

}  // namespace halay
