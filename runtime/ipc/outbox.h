#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace halay {

/// The memory through which a rank's sends reach the other ranks of its host. Piece `i` of a send
/// takes slot `i % kSlots`. It lives in shared memory, and all zeros is its first state.
struct Outbox {
  static constexpr std::size_t kSlots = 4;
  static constexpr std::size_t kSlotBytes = std::size_t{32} << 10;

  struct Slot {
    /// The send whose piece is here, or 0. The sender sets it after writing, and the receiver
    /// clears it after reading. Sequentially consistent, for the Doorbell.
    alignas(64) std::atomic<std::uint64_t> send;
    alignas(64) std::array<std::byte, kSlotBytes> bytes;
  };

  Slot& slot_at(std::size_t offset) { return slots[offset / kSlotBytes % kSlots]; }

  std::array<Slot, kSlots> slots;
};

}  // namespace halay
