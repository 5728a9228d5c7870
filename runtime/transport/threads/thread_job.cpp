#include "runtime/transport/threads/thread_job.h"

#include <halay/error.h>

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <set>

#include "runtime/transport/allgather.h"
#include "support/text.h"

namespace halay::threads {
namespace {

// What the ranks share. As in MPI, a short message is copied at once, and a long one is read from
// its sender's memory when it meets a receive. So a sanitizer sees a buffer that is reused early.
class Network {
 public:
  Network(int size, const Faults& faults) : faults_(faults), random_(faults.seed), ranks_(size) {}

  Transfer send(int from, int to, int tag, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    if (++sent_ == faults_.kill_at && faults_.victim) kill(*faults_.victim);
    check(from, to);
    Message message{++last_id_, from, tag, bytes};
    if (bytes.size() <= Transport::kEagerBytes) {
      message.copy.emplace(bytes.begin(), bytes.end());
      completed_[message.id] = {};
    }
    ranks_[to].messages.emplace(draw_arrival(from, to), std::move(message));
    ranks_[to].changed.notify_all();
    return {last_id_, to, bytes.size()};
  }

  Transfer receive(int rank, int from, int tag, std::span<std::byte> room) {
    const std::scoped_lock lock(mutex_);
    ranks_[rank].receives.push_back({++last_id_, from, tag, room});
    return {last_id_, from, room.size(), /*is_receive=*/true};
  }

  bool test(int rank, Transfer& transfer) {
    const std::scoped_lock lock(mutex_);
    deliver(transfer.is_receive ? rank : transfer.peer);
    if (const auto completed = completed_.extract(transfer.id)) {
      if (transfer.peer == kAnyPeer) std::tie(transfer.peer, transfer.bytes) = completed.mapped();
      return true;
    }
    try {
      check(rank, transfer.peer);
    } catch (const Error&) {
      forget(rank, transfer);
      throw;
    }
    return false;
  }

  void cancel(int rank, const Transfer& transfer) {
    const std::scoped_lock lock(mutex_);
    forget(rank, transfer);
  }

  void check_among(int rank, std::span<const int> peers) {
    const std::scoped_lock lock(mutex_);
    if (peers.empty()) check(rank, kAnyPeer);
    for (const int peer : peers) check(rank, peer);
  }

  void sleep(int rank, Duration limit) {
    std::unique_lock lock(mutex_);
    ranks_[rank].changed.wait_for(lock, limit);
  }

  void abort(int rank) {
    const std::scoped_lock lock(mutex_);
    lost_.insert(rank);
  }

 private:
  struct Message {
    std::uintptr_t id;
    int from;
    int tag;
    std::span<const std::byte> original;
    std::optional<std::vector<std::byte>> copy{};
  };

  struct Receive {
    std::uintptr_t id;
    int from;
    int tag;
    std::span<std::byte> room;
  };

  struct Rank {
    std::multimap<Clock::time_point, Message> messages;  // By their arrival.
    std::map<int, Clock::time_point> last_arrival;       // By sender.
    std::list<Receive> receives;
    std::condition_variable changed;
  };

  // Most messages are prompt, so that the late ones are overtaken.
  Clock::time_point draw_arrival(int from, int to) {
    Clock::time_point arrival = Clock::now();
    if (random_() % 4 == 0) arrival += Duration(random_() % (faults_.longest_delay.count() + 1));
    Clock::time_point& last = ranks_[to].last_arrival[from];
    last = std::max(last, arrival);
    return last;
  }

  void deliver(int to) {
    if (to == killed_) return;
    Rank& rank = ranks_[to];
    const auto end = rank.messages.upper_bound(Clock::now());
    for (auto each = rank.messages.begin(); each != end;) {
      const Message& message = each->second;
      const auto receive = std::ranges::find_if(rank.receives, [&](const Receive& waiting) {
        return waiting.tag == message.tag &&
               (waiting.from == message.from || waiting.from == kAnyPeer);
      });
      if (receive == rank.receives.end()) {
        ++each;
        continue;
      }
      complete(message, *receive);
      rank.receives.erase(receive);
      each = rank.messages.erase(each);
    }
  }

  void complete(const Message& message, const Receive& receive) {
    const std::span<const std::byte> bytes = message.copy ? *message.copy : message.original;
    if (bytes.size() > receive.room.size()) {
      throw Error(ErrorCode::Aborted, concat("a message from rank ", message.from, " is too long"));
    }
    std::ranges::copy(bytes, receive.room.begin());
    completed_[receive.id] = {message.from, bytes.size()};
    if (!message.copy) completed_[message.id] = {};
  }

  void forget(int rank, const Transfer& transfer) {
    if (completed_.erase(transfer.id) > 0) return;
    if (transfer.is_receive) {
      std::erase_if(ranks_[rank].receives,
                    [&](const auto& each) { return each.id == transfer.id; });
    } else {
      std::erase_if(ranks_[transfer.peer].messages,
                    [&](const auto& each) { return each.second.id == transfer.id; });
    }
  }

  void kill(int victim) {
    killed_ = victim;
    lost_.insert(victim);
    for (Rank& rank : ranks_) {
      std::erase_if(rank.messages, [&](const auto& each) { return each.second.from == victim; });
    }
  }

  // Ranks that leave because of a killed one are not the cause, so the error names that one.
  void check(int rank, int peer) const {
    if (lost_.empty()) return;
    if (peer != kAnyPeer && !lost_.contains(peer) && !lost_.contains(rank)) return;
    const int cause = killed_.value_or(peer == kAnyPeer ? *lost_.begin() : peer);
    throw Error(ErrorCode::Aborted, concat("rank ", cause, " is lost"));
  }

  const Faults faults_;
  std::mutex mutex_;  // Guards the rest.
  std::mt19937_64 random_;
  std::vector<Rank> ranks_;
  std::map<std::uintptr_t, std::pair<int, std::size_t>> completed_;  // A receive's sender and size.
  std::uintptr_t last_id_ = 0;
  std::uint64_t sent_ = 0;
  std::set<int> lost_;
  std::optional<int> killed_;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<Network> network, int rank)
      : network_(std::move(network)), rank_(rank) {}

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    return network_->send(rank_, peer, tag, message);
  }
  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    return network_->receive(rank_, peer, tag, room);
  }
  bool test(Transfer& transfer) override { return network_->test(rank_, transfer); }
  void cancel(Transfer& transfer, const std::shared_ptr<void>& /*owner*/) noexcept override {
    network_->cancel(rank_, transfer);
  }
  void check_among(std::span<const int> ranks) override { network_->check_among(rank_, ranks); }
  void sleep(Duration limit) override { network_->sleep(rank_, limit); }
  void abort() noexcept override { network_->abort(rank_); }

 private:
  std::shared_ptr<Network> network_;
  int rank_;
};

}  // namespace

std::vector<JobConnection> connect(int size, const Faults& faults) {
  const auto network = std::make_shared<Network>(size, faults);
  std::vector<JobConnection> connections;
  for (int rank = 0; rank < size; ++rank) {
    const auto transport = std::make_shared<ThreadTransport>(network, rank);
    auto bootstrap = std::make_unique<ChannelBootstrap>(
        Channel(transport, *Group::world(rank, size), Traffic::Setup), Settings(),
        [transport] { transport->check_peers(); });
    connections.push_back(
        {std::move(bootstrap), transport, "this process", TransportKind::Threads});
  }
  return connections;
}

}  // namespace halay::threads
