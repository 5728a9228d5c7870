#include "launcher/channel/hub.h"

#include <utility>

#include <unistd.h>

namespace halay::launcher {
namespace {

// Takes the same time wherever they differ.
bool is_same_secret(const std::string& given, const std::string& secret) {
  if (given.size() != secret.size()) return false;
  int difference = 0;
  for (std::size_t i = 0; i < secret.size(); ++i) difference |= given[i] ^ secret[i];
  return difference == 0;
}

}  // namespace

Hub::Hub(int ranks, bool has_other_hosts)
    : local_(listen_locally(SOCK_STREAM)),
      network_(has_other_hosts ? listen_on_network() : Listener{Descriptor(), ""}),
      ticket_{random_word(), random_word(), local_.name, network_.name, {}} {
  for (int rank = 0; rank < ranks; ++rank) expect(rank);
}

void Hub::send(int rank, const Message& message) {
  if (const auto slot = ranks_.find(rank); slot != ranks_.end())
    slot->second.connection.send(message);
}

void Hub::send_to_all(const StringList& order) {
  const Message message = Message::of(order);
  for (auto& [rank, slot] : ranks_) slot.connection.send(message);
}

void Hub::watch(Poller& poller) const {
  poller.watch(local_.socket.get());
  poller.watch(network_.socket.get());
  for (const auto& [rank, slot] : ranks_) slot.connection.watch(poller);
  for (const Visitor& visitor : visitors_) visitor.connection.watch(poller);
}

void Hub::greet(const Listener& listener) {
  for (int turn = 0; turn < 32; ++turn) {
    Descriptor socket = accept_from(listener);
    if (!socket) return;
    if (&listener == &local_ && peer_of(socket).uid != geteuid()) continue;
    // Connections that say nothing must not use up the descriptors. A supervisor tries again.
    if (visitors_.size() >= ranks_.size() + 32) visitors_.pop_front();
    visitors_.push_back({Connection(std::move(socket))});
    visitors_.back().connection.send({"halayrun", ticket_.job});
  }
}

void Hub::examine(Connection& visitor, std::vector<Arrival>& arrivals) {
  const std::vector<Message> messages = visitor.exchange();
  if (messages.empty()) return;
  Connection connection = std::exchange(visitor, Connection());
  const StringList words = messages.front().words();
  const std::optional<int> rank = whole_number(words[2]);
  if (!is_same_secret(words[1], ticket_.secret) || !rank || !ranks_.contains(*rank)) return;
  Slot& slot = ranks_[*rank];
  if (words[0] == "hello" && !slot.is_taken) {
    slot = {std::move(connection), true};
    slot.connection.send(StringList{"welcome"});
  } else if (words[0] != "knock" || !slot.connection.is_open()) {
    return;
  }
  arrivals.push_back({*rank, Message::of({words[0]})});
}

std::vector<Hub::Arrival> Hub::receive(const Poller& poller) {
  std::vector<Arrival> arrivals;
  for (auto& [rank, slot] : ranks_) {
    Connection& connection = slot.connection;
    if (!poller.is_ready(connection.socket().get())) continue;
    for (Message& message : connection.exchange()) arrivals.push_back({rank, std::move(message)});
    if (!connection.is_open()) arrivals.push_back({rank, Message::of({"gone"})});
  }
  std::erase_if(visitors_, [&](Visitor& visitor) {
    if (poller.is_ready(visitor.connection.socket().get())) {
      examine(visitor.connection, arrivals);
      return !visitor.connection.is_open();
    }
    return Clock::now() - visitor.since > std::chrono::seconds(30);
  });
  for (const Listener* listener : {&local_, &network_}) {
    if (poller.is_ready(listener->socket.get())) greet(*listener);
  }
  return arrivals;
}

}  // namespace halay::launcher
