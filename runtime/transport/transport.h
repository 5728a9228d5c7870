#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "support/clock.h"

namespace halay {

inline constexpr int kAnyPeer = -1;

/// A send or a receive that has been started.
struct Transfer {
  std::uintptr_t id = 0;  ///< The transport's own.
  int peer = kAnyPeer;    ///< A receive from any peer has the sender here once it is complete,
  std::size_t bytes = 0;  ///< and the message's length here.
  bool is_receive = false;
};

/// Messages between the ranks of a job. Only sleep() blocks, and any thread may call.
///
/// Messages with the same sender, receiver and tag pair up with the receives in the order in which
/// both were started. Nothing else is ordered. A failure is an Aborted error that names the peer.
class Transport {
 public:
  /// A message up to this length arrives without further calls by its sender.
  static constexpr std::size_t kEagerBytes = 3968;

  virtual ~Transport() = default;

  /// The memory is in use until test() has returned true. A message has less than 2 GiB.
  virtual Transfer send(int peer, int tag, std::span<const std::byte> message) = 0;
  virtual Transfer receive(int peer, int tag, std::span<std::byte> room) = 0;

  /// Whether the transfer is complete. After it has returned true or thrown, the transfer is over.
  virtual bool test(Transfer& transfer) = 0;

  /// Ends a transfer that is not over. A transport that cannot let go of the buffer at once keeps
  /// `owner` until it has.
  virtual void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept = 0;

  /// Throws if a peer is known to be lost, whether or not a transfer needs it.
  void check_peers() { check_among({}); }

  /// The same for only these ranks, or for all if there are none. It may also throw for another
  /// rank whose loss ends the job.
  virtual void check_among(std::span<const int> ranks) = 0;

  /// Returns after `limit`, or sooner if a transfer may have completed.
  virtual void sleep(Duration limit) = 0;

  /// This rank leaves although messages may still be on their way, and will wait for no peer.
  virtual void abort() noexcept = 0;
};

}  // namespace halay
