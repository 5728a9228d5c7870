#pragma once

#include <deque>

#include "runtime/ipc/host_links.h"
#include "runtime/point_to_point/matcher.h"

namespace halay {

/// Moves the bytes of matched sends and receives, a piece at a time: through the sender's Outbox
/// within a host, and otherwise over the transport. That only ever sees this class's own buffers,
/// so after a failure a late message cannot reach a tensor.
class Streams {
 public:
  /// `links` must outlive it. No message is longer than `message_bytes`.
  Streams(Channel channel, const HostLinks& links, std::size_t message_bytes)
      : channel_(std::move(channel)),
        links_(links),
        piece_bytes_(std::min(message_bytes, kLongestPiece)) {}
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams() { abandon(); }

  void start(const Matcher::Match& match);

  /// Does a bounded piece of work, and appends the ops that have ended. False if none moved.
  bool progress(Operations& ended);

  bool is_idle() const { return queues_.empty(); }
  bool needs_polling() const;

  /// Lets go of all ops. Returns whether there were any.
  bool abandon();

 private:
  static constexpr std::size_t kLongestPiece = std::size_t{256} << 10;

  using Buffer = std::shared_ptr<std::vector<std::byte>>;

  struct Piece {
    Buffer buffer;
    Transfer transfer;
  };

  // The ops of one peer and direction. Only the first moves.
  struct Queue {
    std::deque<Matcher::Match> matches;
    std::size_t posted = 0, moved = 0;  // Bytes.
    std::deque<Piece> pieces;
  };

  bool move_through_memory(Queue& queue, bool sends);
  bool move_over_transport(Queue& queue, bool sends);

  Channel channel_;
  const HostLinks& links_;
  std::size_t piece_bytes_;
  std::map<std::pair<int, bool>, Queue>
      queues_;  // By peer, and whether this rank sends. None is empty.
  std::vector<Buffer> idle_buffers_;
};

}  // namespace halay
