#include "runtime/point_to_point/streams.h"

#include <cstring>

namespace halay {
namespace {

constexpr std::size_t kPiecesInFlight = 8;

// The pieces of a receive come in order.
void store_piece(Operation& receive, std::size_t offset, const std::byte* piece,
                 std::size_t bytes) {
  if (receive.fetch != nullptr) {
    receive.fetch->answer.append(reinterpret_cast<const char*>(piece), bytes);
  } else {
    std::memcpy(receive.first.output + offset, piece, bytes);
  }
}

}  // namespace

void Streams::start(const Matcher::Match& match) {
  queues_[{match.peer, match.operation->signature.collective == Collective::Send}]
      .matches.push_back(match);
}

bool Streams::progress(Operations& ended) {
  bool moved = false;
  for (auto each = queues_.begin(); each != queues_.end();) {
    const auto [peer, sends] = each->first;
    Queue& queue = each->second;
    moved |= links_.outbox_of(peer) != nullptr ? move_through_memory(queue, sends)
                                               : move_over_transport(queue, sends);
    if (Operation* operation = queue.matches.front().operation;
        queue.moved == operation->first.bytes) {
      ended.push_back(operation);
      queue.matches.pop_front();
      queue.posted = queue.moved = 0;
    }
    each = queue.matches.empty() ? queues_.erase(each) : std::next(each);
  }
  return moved;
}

// Sends to several peers share the slots. None waits for long, since each piece has a receive.
bool Streams::move_through_memory(Queue& queue, bool sends) {
  const auto [operation, peer, send] = queue.matches.front();
  const TensorBuffers& memory = operation->first;
  Outbox& outbox = *links_.outbox_of(sends ? channel_.rank() : peer);
  std::size_t pieces = 0;
  for (; pieces < kPiecesInFlight && queue.moved < memory.bytes; ++pieces) {
    Outbox::Slot& slot = outbox.slot_at(queue.moved);
    if (slot.send != (sends ? 0 : send)) break;
    const std::size_t bytes = std::min(Outbox::kSlotBytes, memory.bytes - queue.moved);
    if (sends) {
      std::memcpy(slot.bytes.data(), memory.input + queue.moved, bytes);
    } else {
      store_piece(*operation, queue.moved, slot.bytes.data(), bytes);
    }
    slot.send = sends ? send : 0;
    links_.doorbells()[peer]->ring();
    queue.moved += bytes;
  }
  return pieces > 0;
}

bool Streams::move_over_transport(Queue& queue, bool sends) {
  const auto [operation, peer, send] = queue.matches.front();
  const TensorBuffers& memory = operation->first;
  const std::size_t before = queue.posted + queue.moved;
  while (queue.pieces.size() < kPiecesInFlight && queue.posted < memory.bytes) {
    if (idle_buffers_.empty())
      idle_buffers_.push_back(std::make_shared<std::vector<std::byte>>(piece_bytes_));
    const Buffer buffer = idle_buffers_.back();
    const std::span room(buffer->data(), std::min(buffer->size(), memory.bytes - queue.posted));
    if (sends) std::memcpy(room.data(), memory.input + queue.posted, room.size());
    queue.pieces.push_back(
        {buffer, sends ? channel_.send(peer, 0, room) : channel_.receive(peer, 0, room)});
    idle_buffers_.pop_back();
    queue.posted += room.size();
  }
  while (!queue.pieces.empty()) {
    // Taken out before its test, since one that throws is over.
    Piece piece = std::move(queue.pieces.front());
    queue.pieces.pop_front();
    if (!channel_.transport().test(piece.transfer)) {
      queue.pieces.push_front(std::move(piece));
      break;
    }
    const std::size_t bytes = std::min(piece.buffer->size(), memory.bytes - queue.moved);
    if (!sends) store_piece(*operation, queue.moved, piece.buffer->data(), bytes);
    queue.moved += bytes;
    idle_buffers_.push_back(std::move(piece.buffer));
  }
  return queue.posted + queue.moved != before;
}

bool Streams::needs_polling() const {
  return std::ranges::any_of(
      queues_, [this](const auto& each) { return links_.outbox_of(each.first.first) == nullptr; });
}

bool Streams::abandon() {
  for (auto& [key, queue] : queues_) {
    for (Piece& piece : queue.pieces) channel_.transport().cancel(piece.transfer, piece.buffer);
  }
  return !std::exchange(queues_, {}).empty();
}

}  // namespace halay
