#pragma once

#include <list>
#include <map>

#include "launcher/base/sockets.h"
#include "launcher/channel/connection.h"
#include "launcher/channel/ticket.h"

namespace halay::launcher {

/// halayrun's end of the connections. It lets in one holder of the job's secret for each rank.
/// In an elastic job, a worker's number takes the place of the rank.
class Hub {
 public:
  struct Arrival {
    int rank;
    /// Besides the supervisor's own: "hello" first, "knock", and "gone" if it closes.
    Message message;
  };

  /// Opens a port only for a job that `has_other_hosts`. Throws Failure.
  Hub(int ranks, bool has_other_hosts);

  /// Without the addresses.
  const Ticket& ticket() const { return ticket_; }

  /// Lets in one more, besides the first `ranks`.
  void expect(int rank) { ranks_.try_emplace(rank); }

  void watch(Poller& poller) const;

  /// After the poller's wait.
  std::vector<Arrival> receive(const Poller& poller);

  /// It is dropped unless the rank is connected.
  void send(int rank, const Message& message);

  void send_to_all(const StringList& order);

  /// Also keeps the rank from connecting later.
  void close(int rank) { ranks_.erase(rank); }

 private:
  struct Slot {
    Connection connection;
    bool is_taken = false;
  };

  struct Visitor {
    Connection connection;
    Clock::time_point since = Clock::now();
  };

  void greet(const Listener& listener);
  void examine(Connection& visitor, std::vector<Arrival>& arrivals);

  Listener local_, network_;
  Ticket ticket_;
  std::map<int, Slot> ranks_;
  std::list<Visitor> visitors_;  // They have not shown the secret yet.
};

}  // namespace halay::launcher
