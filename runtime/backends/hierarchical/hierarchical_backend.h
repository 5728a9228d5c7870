#pragma once

#include <array>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/ipc/host_memory.h"

namespace halay {

/// An allreduce in two levels, made of two other back ends. Several chunks are under way at once.
///   1. The back end within the host reduce-scatters the chunk into a buffer that its ranks share.
///   2. The back end between the hosts, on each host's first rank, allreduces that buffer in place.
///   3. Every rank copies the buffer to its tensors.
/// So a chunk crosses the network once for each host, and not once for each rank.
class HierarchicalBackend final : public Backend {
 public:
  static std::size_t region_bytes(std::size_t chunk_bytes, int local_ranks);

  /// The size of the reducescatters that the back end within the host gets.
  static std::size_t local_chunk_bytes(std::size_t chunk_bytes, int local_ranks);

  /// False for batches that need the inputs of all ranks in one place, or do not reduce.
  static bool takes(const Batch& batch);

  /// `between_hosts` is null on all but a host's first rank.
  HierarchicalBackend(std::unique_ptr<Backend> within_host, std::unique_ptr<Backend> between_hosts,
                      HostMemory memory, std::vector<int> host_sizes, std::size_t chunk_bytes);

  std::string_view name() const override { return within_host_->name(); }
  void start(Batch& batch) override { queue_.push(batch); }
  bool progress() override;
  bool needs_polling() const override { return between_hosts_ && between_hosts_->needs_polling(); }

 private:
  static constexpr std::size_t kSlots = 4;

  // At the start of each region. The rank's slices of the shared buffers follow.
  struct Counts {
    alignas(64) HostMemory::Count reduced;
    alignas(64) HostMemory::Count exchanged;  // Only the first rank's is used.
    alignas(64) HostMemory::Count drained;
  };

  struct Slot {
    Chunk chunk;
    Batch within_host{};
    Batch between_hosts{};
  };

  bool advance();
  bool start_within_host();
  bool start_between_hosts();
  bool publish_finished(Batch Slot::* step, std::uint64_t& finished, std::uint64_t started,
                        HostMemory::Count& count);
  bool drain();

  Counts& counts(int rank) const { return *reinterpret_cast<Counts*>(memory_.region(rank)); }
  std::byte* slice(int rank, std::uint64_t chunk) const;

  std::array<Slot, kSlots> slots_;  // Before the back ends, which point into them.
  std::unique_ptr<Backend> within_host_;
  std::unique_ptr<Backend> between_hosts_;
  HostMemory memory_;
  std::vector<int> host_sizes_;
  std::size_t chunk_bytes_;
  ChunkQueue queue_;
  std::uint64_t started_ = 0, reduced_ = 0, sent_ = 0, exchanged_ = 0, drained_ = 0;  // Chunks.
};

}  // namespace halay
