#include "runtime/transport/socket/socket_transport.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>
#include <unordered_map>

#include "runtime/transport/lost_peers.h"
#include "runtime/transport/socket/stream.h"
#include "support/text.h"

namespace halay::sockets {
namespace {

// With poll(), each look would cost a step for every rank, and hundreds would do little else.
OwnedDescriptor make_poller() {
  OwnedDescriptor poller(epoll_create1(EPOLL_CLOEXEC));
  if (poller) return poller;
  throw Error(ErrorCode::Aborted,
              "epoll_create1 failed: " + std::generic_category().message(errno));
}

// Every call reads all that has arrived, whether or not a receive waits for it. So a message that
// nobody wants yet holds up no other, and a peer counts as lost only after its last message.
class SocketTransport final : public Transport {
 public:
  SocketTransport(int rank, std::vector<OwnedDescriptor> sockets, std::vector<std::string> hosts)
      : rank_(rank), ready_(sockets.size()), lost_(std::move(hosts)) {
    for (int peer = 0; peer < std::ssize(sockets); ++peer)
      streams_.emplace_back(std::move(sockets[peer]), poller_.get(), peer);
  }

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    const std::scoped_lock lock(mutex_);
    if (peer == rank_) {
      Arrival copy = Arrival::with_room(tag, message.size());
      std::ranges::copy(message, copy.bytes.get());
      deliver(peer, std::move(copy));
      return {0, peer, message.size()};
    }
    const std::uint64_t number = streams_[peer].queue(tag, message);
    streams_[peer].write();
    return {number, peer, message.size()};
  }

  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    const std::scoped_lock lock(mutex_);
    Receive& receive = receives_[++last_id_] = {peer, tag, room};
    auto [early, end] = early_.equal_range(tag);
    while (early != end && !receive.takes(early->second.from)) ++early;
    if (early == end) {
      waiting_.emplace(tag, &receive);
    } else {
      receive.complete(early->second.from, early->second.message);
      early_.erase(early);
    }
    return {last_id_, peer, room.size(), /*is_receive=*/true};
  }

  bool test(Transfer& transfer) override {
    const std::scoped_lock lock(mutex_);
    return transfer.is_receive ? test_receive(transfer) : test_send(transfer);
  }

  void cancel(Transfer& transfer, const std::shared_ptr<void>& /*owner*/) noexcept override {
    const std::scoped_lock lock(mutex_);
    if (transfer.is_receive) {
      forget(transfer.id);
    } else if (transfer.peer != rank_) {
      streams_[transfer.peer].withdraw(transfer.id);
    }
  }

  void check_among(std::span<const int> ranks) override {
    const std::scoped_lock lock(mutex_);
    progress();
    lost_.check_among(ranks);
  }

  void sleep(Duration limit) override {
    std::unique_lock lock(mutex_);
    if (progress()) return;
    lock.unlock();
    pollfd any{poller_.get(), POLLIN, 0};
    wait_for_descriptors({&any, 1}, limit);
  }

  void abort() noexcept override {
    const std::scoped_lock lock(mutex_);
    for (MessageStream& stream : streams_) stream.close();
    lost_.note_abort();
  }

 private:
  static constexpr int kMessagesPerCall = 256;  // From each peer, so that a call always ends.

  struct Receive {
    int peer = kAnyPeer;
    int tag = 0;
    std::span<std::byte> room;
    std::optional<std::size_t> length{};  // Of the message, once it is there.

    bool takes(int from) const { return peer == from || peer == kAnyPeer; }

    void complete(int from, const Arrival& message) {
      peer = from;
      length = message.length;
      if (message.length <= room.size())
        std::copy_n(message.bytes.get(), message.length, room.data());
    }
  };

  struct EarlyMessage {
    int from;
    Arrival message;
  };

  // False if no socket was ready.
  bool progress() {
    const int events = epoll_wait(poller_.get(), ready_.data(), static_cast<int>(ready_.size()), 0);
    if (events <= 0) return false;
    for (const epoll_event& event : std::span(ready_).first(events)) {
      const int peer = event.data.fd;
      MessageStream& stream = streams_[peer];
      stream.write();
      // A peer that takes no more has gone, so its messages come to an end.
      for (int count = 0; count < kMessagesPerCall || stream.cannot_send(); ++count) {
        std::optional<Arrival> message = stream.read();
        if (!message) break;
        deliver(peer, std::move(*message));
      }
      if (!stream.cannot_send()) continue;
      stream.close();
      lost_.note(peer, "is lost: its process has ended, or has left the job");
    }
    return true;
  }

  void deliver(int from, Arrival message) {
    const int tag = message.tag;
    auto [waiting, end] = waiting_.equal_range(tag);
    while (waiting != end && !waiting->second->takes(from)) ++waiting;
    if (waiting == end) {
      early_.emplace(tag, EarlyMessage{from, std::move(message)});
    } else {
      waiting->second->complete(from, message);
      waiting_.erase(waiting);
    }
  }

  bool test_send(const Transfer& transfer) {
    const MessageStream& stream = streams_[transfer.peer];
    if (transfer.peer == rank_ || stream.has_sent(transfer.id)) return true;
    progress();
    if (stream.has_sent(transfer.id)) return true;
    if (lost_.contains(transfer.peer)) throw lost_.error_for(transfer.peer);
    return false;
  }

  bool test_receive(Transfer& transfer) {
    const Receive& pending = receives_.at(transfer.id);
    if (!pending.length) progress();
    if (!pending.length && (pending.peer == kAnyPeer || !lost_.contains(pending.peer)))
      return false;
    const Receive receive = pending;
    forget(transfer.id);
    if (!receive.length) throw lost_.error_for(receive.peer);
    if (*receive.length > receive.room.size()) {
      throw Error(ErrorCode::Aborted,
                  concat("a message from ", lost_.describe(receive.peer), " is too long"));
    }
    transfer.peer = receive.peer;
    transfer.bytes = *receive.length;
    return true;
  }

  void forget(std::uintptr_t id) {
    const auto found = receives_.find(id);
    if (found == receives_.end()) return;
    auto [waiting, end] = waiting_.equal_range(found->second.tag);
    while (waiting != end && waiting->second != &found->second) ++waiting;
    if (waiting != end) waiting_.erase(waiting);
    receives_.erase(found);
  }

  const int rank_;
  const OwnedDescriptor poller_ = make_poller();
  std::mutex mutex_;                   // Guards the rest.
  std::deque<MessageStream> streams_;  // By rank. This rank's has no socket.
  std::vector<epoll_event> ready_;
  LostPeers lost_;
  std::unordered_map<std::uintptr_t, Receive> receives_;  // Until they are over.
  std::uintptr_t last_id_ = 0;
  // Both are by tag, and oldest first within a tag.
  std::multimap<int, Receive*> waiting_;
  std::multimap<int, EarlyMessage> early_;
};

}  // namespace

std::shared_ptr<Transport> make_transport(int rank, std::vector<OwnedDescriptor> sockets,
                                          std::vector<std::string> hosts) {
  return std::make_shared<SocketTransport>(rank, std::move(sockets), std::move(hosts));
}

}  // namespace halay::sockets
