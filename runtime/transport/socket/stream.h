#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/transport/descriptors.h"

namespace halay::sockets {

/// A message that has arrived whole.
struct Arrival {
  int tag = 0;
  std::size_t length = 0;
  std::unique_ptr<std::byte[]> bytes;  // NOLINT(modernize-avoid-c-arrays): it needs no zeros.

  static Arrival with_room(int tag, std::size_t length) {
    // NOLINTNEXTLINE(modernize-avoid-c-arrays)
    return {tag, length, std::make_unique_for_overwrite<std::byte[]>(length)};
  }
};

/// Tagged messages over one nonblocking stream socket. Not thread-safe.
class MessageStream {
 public:
  /// Keeps what it waits for in the epoll set `poller`, under `key`. Throws Aborted.
  MessageStream(OwnedDescriptor socket, int poller, int key);

  /// Queues a message, and returns its number. Its memory is in use until has_sent().
  std::uint64_t queue(int tag, std::span<const std::byte> message);
  bool has_sent(std::uint64_t number) const { return number < sent_; }

  /// Lets go of a message's memory. One that has begun to leave is finished from a copy.
  void withdraw(std::uint64_t number);

  /// Writes what the socket takes.
  void write();

  /// The next message, if all of it is there.
  std::optional<Arrival> read();

  /// Whether read() has come to the end, or close() was called.
  bool has_ended() const { return has_ended_; }

  /// Whether the queued messages will never leave.
  bool cannot_send() const { return cannot_send_; }

  /// The peer can still read what has been written.
  void close();

 private:
  struct Header {
    std::uint32_t tag, length;
  };

  struct Outgoing {
    Header header;
    std::size_t header_written = 0;
    std::span<const std::byte> rest;
    std::vector<std::byte> copy{};
  };

  // Reads until `room` is full, of which `filled_` bytes are there already.
  bool fill(std::span<std::byte> room);

  void write_queued();
  bool change_interest(int operation);

  OwnedDescriptor socket_;
  int poller_, key_;
  bool awaits_room_ = false;
  std::deque<Outgoing> outgoing_;
  std::uint64_t sent_ = 0;  // The number of the first in that queue.
  Header header_{};
  std::optional<Arrival> incoming_;  // Once its header is there.
  std::size_t filled_ = 0;
  bool has_ended_ = false, cannot_send_ = false;
};

}  // namespace halay::sockets
