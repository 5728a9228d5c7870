#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "support/clock.h"

namespace halay {

/// Lets a rank's threads sleep until there is something to do, and any process of the host wake
/// them. It lives in shared memory, and all zeros is its first state.
///
/// A sleeper takes a ticket, listens, checks for work once more, and then sleeps on the ticket. A
/// ringer publishes the work and then rings. Every access here, and those two of the work, must be
/// sequentially consistent: then the sleeper sees the work or the ringer sees the listener.
struct Doorbell {
  enum Sleeper : std::uint32_t { kBackground = 1, kCallers = 2, kAnyone = 3 };

  std::uint32_t ticket(Sleeper who) const { return rings[who - 1].load(); }

  void listen(Sleeper who) { listeners |= who; }

  void stop_listening(Sleeper who) {
    if ((listeners.load() & who) != 0) listeners &= ~who;
  }

  /// Returns at once if `who` was woken since it took `ticket`. May return early.
  void sleep(Sleeper who, std::uint32_t ticket, Duration limit);

  /// Wakes those of `who` that listen, and costs one load if none does.
  void ring(Sleeper who = kAnyone) {
    if ((listeners.load() & who) == 0) return;
    const std::uint32_t listening = listeners.fetch_and(~who) & who;
    if ((listening & kCallers) != 0) wake(kCallers);
    if ((listening & kBackground) != 0) wake(kBackground);
  }

  /// Wakes `who`, listening or not.
  void wake(Sleeper who);

  alignas(64) std::atomic<std::uint32_t> listeners{0};
  std::array<std::atomic<std::uint32_t>, 2> rings{};

  /// How many frames the ranks of this host have sent to this one through the transport.
  alignas(64) std::atomic<std::uint64_t> frames{0};
};

}  // namespace halay
