#pragma once

#include <deque>

#include "runtime/backends/backend.h"
#include "runtime/backends/hierarchical/routes.h"
#include "runtime/backends/hierarchical/two_level_sum.h"
#include "runtime/backends/net/bulk_channel.h"

namespace halay {

/// Collectives in two levels, so that a byte crosses a host's link at most once each way.
///
/// Routes cuts a chunk into shares. Each has an owner, and on each host a carrier. Several chunks
/// are under way at once, in these stages:
///   collect   the host's ranks reduce each share into its carrier's buffer
///   combine   the carriers send it to the owner, which reduces it
///   spread    the owner sends it to the carriers
///   deliver   they give it to the ranks of their hosts
/// A reducescatter ends with the second, except for shares that another host owns. A copy begins
/// with the third, or with the second if its source has to send it to its owner. An alltoall uses
/// the first within a host and the second between hosts. The transport only ever sees this class's
/// own buffers.
class HierarchicalBackend final : public Backend {
 public:
  /// Two back ends among the ranks of this host, since the two stages keep no common order.
  struct WithinHost {
    std::unique_ptr<Backend> collect, deliver;
  };

  /// `tree` is that of the channel's ranks.
  HierarchicalBackend(WithinHost within_host, BulkChannel channel, const Tree& tree,
                      Reducer reducer, std::size_t chunk_bytes);

  /// False for a batch that a NetBackend has to do, or does at least as well.
  bool takes(const Batch& batch) const;

  std::string_view name() const override { return has_one_level() ? "MPI" : "SHM"; }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return finished_ != started_; }

 private:
  static constexpr std::size_t kSlots = 4;

  // The first two have each share that this rank carries, one after another.
  struct Buffers {
    std::vector<std::byte> inputs, results;
    std::vector<std::byte> received;  // What the other hosts have for this rank.
  };

  // A share that this rank carries.
  struct Carried {
    Share share;
    std::size_t at;
    std::size_t rows_at;  // In `received`, if this rank reduces it: a row for each host.
  };

  struct Slot {
    explicit Slot(Transport& transport)
        : inputs(transport, buffers), results(transport, buffers), sends(transport, buffers) {}

    const Batch& batch() const { return *chunk.batch; }

    Chunk chunk;
    std::uint64_t number = 0;
    std::vector<Share> shares;
    std::vector<Carried> carried;
    Batch local{};  // The step of collect, and then that of deliver.
    std::shared_ptr<Buffers> buffers = std::make_shared<Buffers>();
    TransferList inputs, results, sends;
  };

  bool has_one_level() const { return tree_.host_count() == tree_.size(); }
  Slot& slot_of(std::uint64_t chunk) { return slots_[chunk % kSlots]; }
  bool advance();

  // A chunk's steps. Each waits for what the one before has started.
  void begin(Slot& slot);
  void send_inputs(Slot& slot);
  void combine_and_spread(Slot& slot);
  void deliver(Slot& slot);

  void lay_out(Slot& slot);
  void post_receives(Slot& slot);
  void collect(Slot& slot);
  void combine(Slot& slot, const Carried& own);
  bool needs_result(const Batch& batch, const Share& share, int host) const;

  void begin_alltoall(Slot& slot);
  void send_alltoall(Slot& slot);
  void end_alltoall(Slot& slot);

  void send(Slot& slot, const std::byte* data, std::size_t bytes, int to, BulkChannel::Tag tag);
  void receive(Slot& slot, std::byte* data, std::size_t bytes, int from, BulkChannel::Tag tag);

  BulkChannel channel_;
  Routes routes_;
  const Tree& tree_ = routes_.tree();
  int rank_, host_;
  const std::vector<int>& local_ranks_ = tree_.ranks_of(host_);
  TwoLevelSum sum_;
  Reducer reducer_;
  std::size_t chunk_bytes_;
  std::vector<const std::byte*> sources_;  // Only lends combine() its room.

  ChunkQueue queue_;
  std::deque<Slot> slots_;
  WithinHost within_host_;  // After the slots, into which they point.
  std::uint64_t started_ = 0, sent_ = 0, combined_ = 0, delivered_ = 0, finished_ = 0;  // Chunks.
};

}  // namespace halay
