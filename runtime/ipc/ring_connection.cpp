#include "runtime/ipc/ring_connection.h"

#include <utility>

namespace halay {

void RingConnection::send(std::uint8_t kind, std::string_view bytes) {
  if (backlog_.empty()) bytes.remove_prefix(write(kind, bytes));
  if (!bytes.empty()) backlog_.push_back({kind, std::string(bytes)});
}

// Returns how many bytes found room.
std::size_t RingConnection::write(std::uint8_t kind, std::string_view bytes) {
  std::size_t done = 0;
  while (done < bytes.size()) {
    if (written_ == read_by_peer_ + Ring::kFrames) {
      read_by_peer_ = out_->read.load(std::memory_order_acquire);
      if (written_ == read_by_peer_ + Ring::kFrames) break;
    }
    Ring::Frame& frame = out_->frames[written_ % Ring::kFrames];
    const std::size_t size = bytes.copy(frame.bytes.data(), frame.bytes.size(), done);
    done += size;
    frame.size = static_cast<std::uint16_t>(size);
    frame.kind = kind;
    frame.continued = done < bytes.size();
    frame.number = ++written_;
  }
  if (done > 0) doorbell_->ring();
  return done;
}

bool RingConnection::progress(const Deliver& deliver) {
  bool moved = false;
  for (; !backlog_.empty(); backlog_.pop_front()) {
    Waiting& next = backlog_.front();
    const std::size_t done = write(next.kind, std::string_view(next.bytes).substr(next.sent));
    moved |= done > 0;
    next.sent += done;
    if (next.sent < next.bytes.size()) break;
  }

  for (std::size_t frames = 0; frames < Ring::kFrames; ++frames) {
    const Ring::Frame& frame = in_->frames[read_ % Ring::kFrames];
    if (frame.number != read_ + 1) break;
    ++read_;  // First, so that a message on which `deliver` throws does not come again.
    moved = true;
    const std::string_view part(frame.bytes.data(), frame.size);
    if (frame.continued) {
      partial_ += part;
    } else if (partial_.empty()) {
      deliver(peer_, frame.kind, part);
    } else {
      deliver(peer_, frame.kind, std::exchange(partial_, {}) += part);
    }
    in_->read.store(read_, std::memory_order_release);
  }
  return moved;
}

}  // namespace halay
