#pragma once

#include "runtime/transport/channel.h"

namespace halay {

/// A Channel for the chunks of batches. It cuts them into messages that suit the network, and keeps
/// a sender from running far ahead.
class BulkChannel {
 public:
  /// Messages pair up in the order in which both ends start them. So a chunk's second step cannot
  /// share its tag with the first, which a later chunk may take sooner.
  enum Tag { kInput, kResult, kPace };

  BulkChannel(Channel channel, std::size_t message_bytes)
      : channel_(std::move(channel)), message_bytes_(message_bytes) {}

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  Transport& transport() const { return channel_.transport(); }

  void send(const std::byte* data, std::size_t bytes, int to, Tag tag, TransferList& list) const {
    for (std::size_t at = 0; at < bytes; at += message_bytes_) {
      list.add(channel_.send(to, tag, {data + at, std::min(bytes - at, message_bytes_)}));
    }
  }

  void receive(std::byte* data, std::size_t bytes, int from, Tag tag, TransferList& list) const {
    for (std::size_t at = 0; at < bytes; at += message_bytes_) {
      list.add(channel_.receive(from, tag, {data + at, std::min(bytes - at, message_bytes_)}));
    }
  }

  /// A rank that only sends hears nothing back, and the transport would store whatever a slow
  /// receiver is sent. So every so often, a chunk is only over once its receivers have got that
  /// far. All ranks count the same chunks.
  void report_pace(std::uint64_t chunk, int sender, TransferList& list) const {
    if (is_paced(chunk)) list.add(channel_.send(sender, kPace, {}));
  }
  void await_pace(std::uint64_t chunk, int receiver, TransferList& list) const {
    if (is_paced(chunk)) list.add(channel_.receive(receiver, kPace, {}));
  }

 private:
  static bool is_paced(std::uint64_t chunk) { return chunk % 64 == 63; }

  Channel channel_;
  std::size_t message_bytes_;
};

/// The start of `buffer`, which grows to at least `bytes`.
inline std::byte* room_in(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return buffer.data();
}

}  // namespace halay
