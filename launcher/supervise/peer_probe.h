#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/base/poller.h"
#include "launcher/base/sockets.h"
#include "launcher/channel/ticket.h"

namespace halay::launcher {

/// Finds out which other hosts of an elastic job this one reaches, by connecting to a port of each
/// at every heartbeat. No byte is sent, and the kernel answers, so a busy or stopped peer counts as
/// reached. connection.h has the messages. No call blocks.
class PeerProbe {
 public:
  /// Opens the port for the other hosts. Call it after use_network(). Throws Failure.
  explicit PeerProbe(Liveness liveness) : liveness_(liveness) {}

  /// The report "address".
  StringList describe_address() const;

  /// The order "probe".
  void take_order(const StringList& words, Clock::time_point now);

  void watch(Poller& poller) const;

  /// Call after each wait, before take_order().
  void advance(const Poller& poller, Clock::time_point now);

  /// The report "unreached", if it has changed.
  std::optional<StringList> take_report(Clock::time_point now);

 private:
  struct Peer {
    Clock::time_point reached_at;  // Or when it was first listed.
    std::string address{};         // As its host has reported it.
    std::string port{};
    StringList addresses{};
    std::vector<Descriptor> attempts{};  // One for each address. The first success counts.
    std::vector<Descriptor> overdue{};   // Those of an earlier try.
    Clock::time_point tried_at{};
    bool is_confirmed = false;  // It has been reached since the last order.
    bool has_failed = false;    // In the last try that has ended.
  };

  static void start_try(Peer& peer, Clock::time_point now);
  static void note_reached(Peer& peer, Clock::time_point now);
  void follow_try(Peer& peer, const Poller& poller, Clock::time_point now) const;
  std::optional<StringList> make_report(Clock::time_point now) const;

  Liveness liveness_;
  Listener listener_ = listen_on_network();
  std::string serial_;                 // Of the last order.
  std::map<std::string, Peer> peers_;  // By machine.
  StringList last_report_;
};

}  // namespace halay::launcher
