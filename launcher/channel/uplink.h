#pragma once

#include "launcher/channel/connection.h"
#include "launcher/channel/ticket.h"

namespace halay::launcher {

/// A supervisor's end of its connection.
class Uplink {
 public:
  /// Connects to halayrun and is let in, or throws Failure at the `limit`.
  Uplink(Ticket ticket, int rank, Duration limit);

  void send(const Message& message) { connection_.send(message); }
  void send(const StringList& words) { connection_.send(words); }
  void watch(Poller& poller) const { connection_.watch(poller); }
  std::vector<Message> receive();

  /// False once halayrun has closed the connection, or has died.
  bool is_open() const { return connection_.is_open(); }

  bool is_local() const { return address_.empty(); }

  /// Call several times a second. Knocks if need be, and returns whether halayrun's host is lost. A
  /// halayrun that is only stopped is not lost, since its kernel still answers.
  bool is_cut_off(const Liveness& liveness);

 private:
  struct Attempt {
    std::string address;
    Connection connection;
  };

  std::vector<Attempt> start_attempts() const;
  bool advance(Attempt& attempt);

  Ticket ticket_;
  std::string rank_, address_;
  Connection connection_, knock_;
  std::vector<Message> early_;  // Those that came with the welcome.
  bool has_said_hello_ = false, has_knocked_ = false;
  Clock::time_point last_contact_ = Clock::now(), last_knock_;
};

}  // namespace halay::launcher
