#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/backends/direct/offer.h"
#include "runtime/ipc/host_memory.h"
#include "runtime/ipc/peer_arenas.h"

namespace halay {

/// Collectives without a staging copy, on buffers in the arenas of one host's ranks. It stands in
/// front of another back end, which gets every other batch.
///
/// For each large batch, a rank either declines or offers its buffers. One that declines waits for
/// nobody. If all have offered, each does its share of the work in the others' buffers, and the
/// batch ends when all are done. In an allreduce that share is one slice, which it reduces from all
/// inputs into all outputs. In the other kinds a rank only reads, and writes its own outputs. So do
/// two ranks in an allreduce whose outputs are ordinary memory.
class DirectBackend final : public Backend {
 public:
  /// A smaller batch goes straight to the other back end.
  static constexpr std::size_t kLeastBytes = std::size_t{16} << 10;

  static std::size_t region_bytes() { return sizeof(Control); }

  DirectBackend(std::unique_ptr<Backend> staged, HostMemory memory, PeerArenas arenas,
                Reducer reducer);

  std::string_view name() const override { return staged_->name(); }
  void start(Batch& batch) override;
  bool progress() override;
  bool needs_polling() const override { return staged_->needs_polling(); }

  /// Afterwards no peer writes to this rank's buffers, or finishes with values that it reads there.
  bool abandon() override;

 private:
  // A rank's status is kStatuses * the number of the batch that it is at, plus the Access that it
  // offers, plus kDone. So it only grows.
  static constexpr std::uint64_t kDone = Offer::kAnyAccess + 1;
  static constexpr std::uint64_t kStatuses = 2 * kDone;

  // Each rank writes only its own. All accesses are sequentially consistent: a rank sets
  // `is_working` and then reads `withdrawn`, and one that gives up does the reverse.
  struct Control {
    alignas(64) HostMemory::Count status;  // It publishes `offer`.
    Offer offer;
    alignas(64) std::atomic<bool> is_working;          // It may be in the others' buffers.
    alignas(64) std::atomic<std::uint64_t> withdrawn;  // The number of a batch that it gave up.
  };

  // Of the first batch in the queue.
  enum class State { New, Offered, Working, Done };

  void decide_while_possible();
  bool advance();
  bool await_offers();
  bool work();
  bool finish();
  void hand_over();
  void announce(std::uint64_t status);
  bool has_any_withdrawn() const;
  bool wait_until_peers_stop() const;

  void reduce(const Batch& batch, Range range);
  void copy(const Batch& batch, Range range);
  void fetch(int source, std::size_t its_lane, const Lane& into, Range range);

  Control& control(int rank) const { return *reinterpret_cast<Control*>(memory_.region(rank)); }

  std::unique_ptr<Backend> staged_;
  HostMemory memory_;
  PeerArenas arenas_;
  Reducer reducer_;
  int rank_;
  int size_;

  std::deque<Batch*> queue_;
  State state_ = State::New;
  std::uint64_t number_ = 0;             // Counts the large batches, from 1.
  std::uint64_t access_ = Offer::kNone;  // That this rank offers.
  bool is_sliced_ = false;               // The ranks write to each other.
  Range left_;                           // Of this rank's share.
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace halay
