#pragma once

#include <deque>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/backends/net/bulk_channel.h"

namespace halay {

/// Collectives over the transport, several chunks at a time.
///
/// An allreduce is a direct reduce-scatter and then an allgather: rank i gets everybody's slice i,
/// combines them in rank order and sends the result to all. So each rank sends 2(N-1)/N of the
/// data, and no sum depends on an element's position. A lone lane is broadcast down a binomial
/// tree, or if it is long around a ring, which crosses each link once. Several such lanes go to one
/// rank of each other host, which passes them on. Other lanes go straight to their receivers. The
/// transport only ever sees this class's own buffers, so after a failure a late message cannot
/// reach a tensor.
class NetBackend final : public Backend {
 public:
  /// `hosts` lists the ranks of each host.
  NetBackend(BulkChannel channel, std::vector<std::vector<int>> hosts, Reducer reducer,
             std::size_t chunk_bytes);

  /// The timeline's name for it, which is Horovod's.
  std::string_view name() const override { return "MPI"; }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return finished_ != posted_; }

 private:
  static constexpr std::size_t kSlots = 4;

  struct Buffers {
    std::vector<std::byte> sent;      // This rank's packed chunk.
    std::vector<std::byte> received;  // The other ranks' copies of this rank's slice.
    std::vector<std::byte> result;
  };

  // A part of a slot's result that this rank passes on, once it has arrived.
  struct Forward {
    int to;
    std::size_t at, bytes;
  };

  struct Slot {
    explicit Slot(Transport& transport) : inputs(transport, buffers), rest(transport, buffers) {}

    Chunk chunk;
    std::shared_ptr<Buffers> buffers = std::make_shared<Buffers>();
    TransferList inputs;  // What process() waits for.
    TransferList rest;
    std::vector<Forward> forwards;
  };

  // A chunk's three stages.
  void post(Slot& slot);
  void process(Slot& slot);
  void finish(Slot& slot);

  void post_allreduce(Slot& slot);
  void reduce_slice(Slot& slot);
  void post_scatter(Slot& slot);
  void reduce_rows(Slot& slot);
  void unpack_rows(Slot& slot);
  void post_gather(Slot& slot);
  void post_broadcast(Slot& slot);

  int relay_of(int source, int host) const;
  void report_pace(int sender, Slot& slot) { channel_.report_pace(posted_, sender, slot.rest); }
  void await_pace(int receiver, Slot& slot) { channel_.await_pace(posted_, receiver, slot.rest); }

  BulkChannel channel_;
  int rank_;
  int size_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> ring_;                     // One host after another.
  std::vector<int> place_in_ring_, host_of_;  // By rank.
  RangeReducer reducer_;
  std::size_t chunk_bytes_;
  ChunkQueue queue_;
  std::deque<Slot> slots_;
  std::uint64_t posted_ = 0, processed_ = 0, finished_ = 0;  // Chunks.
};

}  // namespace halay
