#include "runtime/ipc/mailbox.h"

#include <algorithm>

#include "runtime/core/wire.h"
#include "support/backoff.h"

namespace halay {
namespace {

// A frame's last byte is its topic, plus this if the message goes on in the next frame.
constexpr char kContinued = 0x40;

constexpr std::size_t kLongestFrame = std::size_t{72} << 10;

}  // namespace

Mailbox::Mailbox(Channel world, HostLinks& links, std::size_t message_bytes, Deliver deliver)
    : world_(std::move(world)),
      doorbells_(links.doorbells()),
      rings_(links.rings()),
      deliver_(std::move(deliver)),
      deliver_from_ring_([this](int from, std::uint8_t topic, std::string_view bytes) {
        deliver_(from, static_cast<Topic>(topic), bytes);
      }),
      distant_(std::ranges::count(doorbells_, nullptr) > 0),
      inbox_(std::make_shared<std::string>(world_.size() == 2 && distant_
                                               ? std::min(message_bytes, kLongestFrame)
                                               : Transport::kEagerBytes,
                                           '\0')) {}

Mailbox::~Mailbox() {
  if (receive_) world_.transport().cancel(*receive_, inbox_);
  for (Frame& frame : sends_) world_.transport().cancel(frame.transfer, frame.bytes);
}

void Mailbox::send(int to, Topic topic, std::string&& bytes) {
  const auto ring = std::ranges::find(rings_, to, &RingConnection::peer);
  if (ring != rings_.end() && topic != Topic::Timeline) {
    ring->send(static_cast<std::uint8_t>(topic), bytes);
    return;
  }
  const std::size_t room = inbox_->size() - 1;
  const int kind = static_cast<int>(topic);
  if (bytes.size() > room) {
    for (std::size_t at = 0; at < bytes.size(); at += room) {
      const std::string_view part = std::string_view(bytes).substr(at, room);
      std::string frame;
      frame.reserve(part.size() + 1);
      send_frame(to, std::move(frame += part), kind | (at + room < bytes.size() ? kContinued : 0));
    }
  } else if (!bytes.empty()) {
    send_frame(to, std::move(bytes), kind);
  }
  if (doorbells_[to] != nullptr) doorbells_[to]->ring();
  complete_sends();
}

void Mailbox::send_frame(int to, std::string bytes, int kind) {
  bytes += static_cast<char>(kind);
  auto frame = std::make_shared<std::string>(std::move(bytes));
  const Transfer transfer = world_.send(to, 0, std::as_bytes(std::span(*frame)));
  sends_.push_back({std::move(frame), transfer});
  ++sent_[to];
  if (doorbells_[to] != nullptr) ++doorbells_[to]->frames;
}

bool Mailbox::progress(int most_frames) {
  bool moved = !sends_.empty() && complete_sends();
  for (RingConnection& ring : rings_) moved |= ring.progress(deliver_from_ring_);
  for (int frames = 0; frames < most_frames; ++frames) {
    if (!(distant_ || announced()) || !receive_frame()) break;
    moved = true;
  }
  return moved;
}

bool Mailbox::in_transit() const {
  return !sends_.empty() || announced() ||
         std::ranges::any_of(rings_, &RingConnection::is_backed_up);
}

// Here and below, a transfer is taken out before its test, since one that throws is over.
bool Mailbox::complete_sends() {
  const std::size_t before = sends_.size();
  while (!sends_.empty()) {
    Frame frame = std::move(sends_.front());
    sends_.pop_front();
    if (world_.transport().test(frame.transfer)) continue;
    sends_.push_front(std::move(frame));
    break;
  }
  return sends_.size() != before;
}

bool Mailbox::receive_frame() {
  if (!receive_) receive_ = world_.receive(kAnyPeer, 0, std::as_writable_bytes(std::span(*inbox_)));
  Transfer transfer = *std::exchange(receive_, std::nullopt);
  if (!world_.transport().test(transfer)) {
    receive_ = transfer;
    return false;
  }
  const int from = transfer.peer;
  ++received_;
  if (doorbells_[from] != nullptr) ++near_received_;

  const std::string_view part(inbox_->data(), transfer.bytes - 1);
  const char kind = (*inbox_)[part.size()];
  const auto topic = static_cast<Topic>(kind & ~kContinued);
  if ((kind & kContinued) != 0) {
    std::string& start = partial_[from];
    if (start.empty()) start.reserve(2 * part.size());
    start += part;
  } else if (auto start = partial_.extract(from)) {
    deliver_(from, topic, start.mapped() += part);
  } else {
    deliver_(from, topic, part);
  }
  return true;
}

bool Mailbox::close(const Channel& setup, bool clean, Clock::time_point deadline) {
  const auto progress_until = [&, start = Clock::now()](const auto& is_done) {
    while (!is_done()) {
      const Clock::time_point now = Clock::now();
      if (now > deadline) return false;
      if (!progress()) world_.transport().sleep(polling_interval(now - start));
    }
    return true;
  };

  Writer own;
  own.put(clean);
  for (const auto& [to, frames] : sent_) own.put(to, frames);
  Allgather counts(setup, own.take());
  if (!progress_until([&] { return counts.progress(); })) return false;

  std::uint64_t expected = 0;
  for (const std::string& bytes : counts.result()) {
    Reader in(bytes);
    clean &= in.get<bool>();
    while (!in.empty()) {
      const int to = in.get<int>();
      const auto frames = in.get<std::uint64_t>();
      if (to == world_.rank()) expected += frames;
    }
  }
  return progress_until([&] { return received_ >= expected && sends_.empty(); }) && clean;
}

}  // namespace halay
