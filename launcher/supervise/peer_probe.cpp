#include "launcher/supervise/peer_probe.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "launcher/hosts/network.h"
#include "support/environment.h"

namespace halay::launcher {
namespace {

// Those on which UCX listens. If its list names no device of IP, any may be in use.
StringList addresses_for_ranks() {
  const std::vector<Interface> own = own_interfaces();
  StringList addresses;
  for (const std::string& device : split(variable("UCX_NET_DEVICES"), ",")) {
    if (const Interface* entry = entry_for_ucx(own, device))
      addresses.push_back(entry->address.text());
  }
  if (!addresses.empty()) return addresses;
  for (const Interface& entry : own) addresses.push_back(entry.address.text());
  return addresses;
}

bool is_lack_of_resources(int error) {
  return error == EMFILE || error == ENFILE || error == ENOBUFS || error == ENOMEM;
}

}  // namespace

StringList PeerProbe::describe_address() const {
  StringList address{listener_.name};
  append(address, addresses_for_ranks());
  return {"address", join(address, ",")};
}

void PeerProbe::take_order(const StringList& words, Clock::time_point now) {
  serial_ = words[1];
  const StringList list = unpack(words[2]);
  std::map<std::string, Peer> before = std::exchange(peers_, {});
  for (std::size_t i = 0; i + 1 < list.size(); i += 2) {
    peers_.insert(before.extract(list[i]));
    Peer& peer = peers_.try_emplace(list[i], Peer{.reached_at = now}).first->second;
    peer.is_confirmed = false;
    if (std::exchange(peer.address, list[i + 1]) != peer.address) {
      const std::size_t comma = std::min(peer.address.find(','), peer.address.size());
      peer.port = peer.address.substr(0, comma);
      peer.addresses = split(peer.address.substr(comma), ",");
      // An address that this host has too, such as that of docker0, leads to this host.
      std::erase_if(peer.addresses, is_this_host);
      peer.attempts.clear();
      peer.overdue.clear();
      peer.has_failed = false;
    }
    if (peer.attempts.empty()) start_try(peer, now);
  }
}

void PeerProbe::watch(Poller& poller) const {
  poller.watch(listener_.socket.get());
  for (const auto& [machine, peer] : peers_) {
    for (const Descriptor& attempt : peer.attempts) poller.watch(attempt.get(), POLLOUT);
    for (const Descriptor& attempt : peer.overdue) poller.watch(attempt.get(), POLLOUT);
  }
}

void PeerProbe::advance(const Poller& poller, Clock::time_point now) {
  while (poller.is_ready(listener_.socket.get()) && accept_from(listener_)) {
  }
  for (auto& [machine, peer] : peers_) {
    follow_try(peer, poller, now);
    if (peer.attempts.empty() && now - peer.tried_at >= liveness_.heartbeat()) start_try(peer, now);
  }
}

std::optional<StringList> PeerProbe::take_report(Clock::time_point now) {
  std::optional<StringList> report = make_report(now);
  if (!report || std::exchange(last_report_, *report) == *report) return std::nullopt;
  return report;
}

// What cannot be tried counts as reached, since only the network's own failure may cost a host.
void PeerProbe::start_try(Peer& peer, Clock::time_point now) {
  peer.tried_at = now;
  bool can_try = !peer.addresses.empty();
  for (const std::string& address : peer.addresses) {
    Descriptor attempt = start_connecting(address, peer.port);
    if (!attempt) {
      can_try &= !is_lack_of_resources(errno);
      continue;
    }
    // It ends with a reset, so that no port is left waiting for a minute.
    const linger at_once{.l_onoff = 1, .l_linger = 0};
    setsockopt(attempt.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
    peer.attempts.push_back(std::move(attempt));
  }
  if (peer.attempts.empty()) peer.has_failed = true;
  if (!can_try) note_reached(peer, now);
}

void PeerProbe::note_reached(Peer& peer, Clock::time_point now) {
  peer.reached_at = now;
  peer.attempts.clear();
  peer.overdue.clear();
  peer.is_confirmed = true;
  peer.has_failed = false;
}

// A try counts as failed early, since TCP's growing pauses would hide that a cut has healed. The
// first such try stays open, for a link whose queue is so full that each answer comes late.
void PeerProbe::follow_try(Peer& peer, const Poller& poller, Clock::time_point now) const {
  const bool is_trying = !peer.attempts.empty();
  const bool is_overdue = is_trying && now - peer.tried_at >= liveness_.between_knocks();
  bool is_reached = false;
  const auto has_ended = [&](const Descriptor& attempt) {
    if (!is_overdue && !poller.is_ready(attempt.get())) return false;
    const int error = connection_error(attempt);
    is_reached |= error == 0;
    return error != EINPROGRESS;
  };
  std::erase_if(peer.attempts, has_ended);
  std::erase_if(peer.overdue, has_ended);
  if (is_overdue && peer.overdue.empty()) peer.overdue.swap(peer.attempts);
  if (is_overdue) peer.attempts.clear();
  if (is_trying && peer.attempts.empty()) peer.has_failed = true;
  if (is_reached) note_reached(peer, now);
}

// Nothing while the first tries after an order are under way.
std::optional<StringList> PeerProbe::make_report(Clock::time_point now) const {
  if (serial_.empty()) return std::nullopt;
  StringList list;
  for (const auto& [machine, peer] : peers_) {
    if (!peer.is_confirmed && !peer.has_failed) return std::nullopt;
    if (!peer.has_failed) continue;
    const Duration silence = now - peer.reached_at;
    if (silence >= liveness_.limit) {
      append(list, {machine, "lost"});
    } else if (silence >= liveness_.limit / 2) {
      append(list, {machine, "failing"});
    } else if (!peer.is_confirmed) {
      append(list, {machine, "unconfirmed"});
    }
  }
  return StringList{"unreached", serial_, pack(list)};
}

}  // namespace halay::launcher
