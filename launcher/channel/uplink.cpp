#include "launcher/channel/uplink.h"

#include <cerrno>
#include <cstdlib>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/base/sockets.h"
#include "launcher/hosts/network.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {

using namespace std::chrono_literals;

Uplink::Uplink(Ticket ticket, int rank, Duration limit)
    : ticket_(std::move(ticket)), rank_(std::to_string(rank)) {
  const Clock::time_point deadline = Clock::now() + limit;
  // halayrun drops connections while strangers crowd it, so there are several rounds.
  for (int round = 0; round < 5; ++round) {
    std::vector<Attempt> attempts = start_attempts();
    has_said_hello_ = false;
    while (!attempts.empty() && Clock::now() < deadline) {
      Poller poller;
      for (const Attempt& attempt : attempts) attempt.connection.watch(poller);
      poller.wait(100ms);
      for (Attempt& attempt : attempts) {
        if (!advance(attempt)) continue;
        address_ = attempt.address;
        connection_ = std::move(attempt.connection);
        return;
      }
      std::erase_if(attempts, [](const Attempt& attempt) { return !attempt.connection.is_open(); });
    }
  }
  throw Failure(EXIT_FAILURE,
                concat("rank ", rank, " (", machine_name(), ") cannot connect to halayrun",
                       ticket_.port.empty() ? "."
                                            : concat(" on port ", ticket_.port, " of ",
                                                     join(ticket_.addresses, ", "),
                                                     ". Check the routes and the firewalls.")));
}

std::vector<Uplink::Attempt> Uplink::start_attempts() const {
  std::vector<Attempt> attempts;
  if (Descriptor local = connect_locally(ticket_.local_name)) {
    attempts.push_back({"", Connection(std::move(local))});
    return attempts;
  }
  for (const std::string& address : ticket_.addresses) {
    // An address that this host has too, such as that of docker0, leads to this host.
    if (!is_this_host(address))
      attempts.push_back({address, Connection(start_connecting(address, ticket_.port))});
  }
  return attempts;
}

// Returns whether it is welcome. The secret goes only to the first that greets as this job.
bool Uplink::advance(Attempt& attempt) {
  std::vector<Message> messages = attempt.connection.exchange();
  if (messages.empty()) return false;
  const StringList words = messages.front().words();
  if (words[0] == "welcome" && has_said_hello_) {
    early_.assign(messages.begin() + 1, messages.end());
    return true;
  }
  if (words[0] == "halayrun" && words[1] == ticket_.job && !std::exchange(has_said_hello_, true)) {
    attempt.connection.send({"hello", ticket_.secret, rank_});
  } else {
    attempt.connection = Connection();
  }
  return false;
}

std::vector<Message> Uplink::receive() {
  std::vector<Message> messages = std::exchange(early_, {});
  for (Message& message : connection_.exchange()) messages.push_back(std::move(message));
  return messages;
}

bool Uplink::is_cut_off(const Liveness& liveness) {
  const Clock::time_point now = Clock::now();
  if (!connection_.is_retransmitting()) {
    last_contact_ = now;
    knock_ = Connection();
    return false;
  }
  if (!has_knocked_ && knock_.is_open()) {
    const int error = connection_error(knock_.socket());
    if (error == 0) {
      knock_.send({"knock", ticket_.secret, rank_});
      has_knocked_ = true;
      last_contact_ = now;
    } else if (error != EINPROGRESS) {
      knock_ = Connection();
    }
  }
  if (now - last_knock_ >= liveness.between_knocks()) {
    last_knock_ = now;
    has_knocked_ = false;
    knock_ = Connection(start_connecting(address_, ticket_.port));
  }
  return liveness.is_lost(now - last_contact_);
}

}  // namespace halay::launcher
