#include "runtime/transport/socket/socket_endpoint.h"

#include <halay/error.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <list>
#include <system_error>

#include "runtime/core/resources.h"
#include "runtime/core/wire.h"
#include "runtime/transport/socket/socket_transport.h"
#include "support/text.h"

namespace halay::sockets {
namespace {

[[noreturn]] void throw_socket_error(const char* call) {
  throw Error(ErrorCode::Aborted,
              concat(call, " failed for a Unix socket: ", std::generic_category().message(errno)));
}

OwnedDescriptor make_socket() {
  OwnedDescriptor made(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!made) throw_socket_error("socket");
  keep_from_forks(made.get());
  return made;
}

// `call` is bind or connect.
template <typename Call>
bool call_with_name(Call call, const OwnedDescriptor& socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0;
}

bool is_own_user(const OwnedDescriptor& socket) {
  ucred other{};
  socklen_t size = sizeof(other);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &other, &size) == 0 &&
         other.uid == geteuid();
}

// Any process can list the names of abstract sockets, so a caller also has to show the secret.
struct Address {
  std::string name, secret;
};

Address address_of(const Peer& peer) {
  Address address;
  Reader(peer.address).fill(address.name, address.secret);
  return address;
}

// What a caller sends first.
std::string greeting(const std::string& secret, int rank) {
  return secret + std::string(reinterpret_cast<const char*>(&rank), sizeof(rank));
}

// Each rank calls the ranks below it, and is called by those above.
class SocketEndpoint final : public Endpoint {
 public:
  SocketEndpoint() {
    if (!call_with_name(bind, listener_, own_.name)) throw_socket_error("bind");
    if (listen(listener_.get(), SOMAXCONN) != 0) throw_socket_error("listen");
  }

  std::string address() const override { return Writer().put(own_.name, own_.secret).take(); }

  std::shared_ptr<Transport> connect(int rank, const std::vector<Peer>& peers,
                                     StartWait& wait) override {
    rank_ = rank;
    sockets_.resize(peers.size());
    wait.until([&] { return advance(peers); },
               [&] { return "a connection to " + format_ranks(unconnected()); });
    return make_transport(rank, std::move(sockets_), hosts_of(peers));
  }

 private:
  static constexpr Duration kBetweenProbes = std::chrono::milliseconds(200);

  std::vector<int> unconnected() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(sockets_); ++rank) {
      if (rank != rank_ && !sockets_[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  // True once all are connected.
  bool advance(const std::vector<Peer>& peers) {
    const bool probes = Clock::now() > next_probe_;
    if (probes) next_probe_ = Clock::now() + kBetweenProbes;
    std::vector<int> gone;
    for (const int rank : unconnected()) {
      if (rank > rank_ && !probes) continue;
      const Address address = address_of(peers[rank]);
      OwnedDescriptor socket = make_socket();
      if (!call_with_name(::connect, socket, address.name)) {
        if (errno == ECONNREFUSED) {
          gone.push_back(rank);
        } else if (errno != EAGAIN) {
          throw_socket_error("connect");
        }
      } else if (rank < rank_) {
        greet(rank, std::move(socket), address.secret);
      }
    }
    // Only now, since a rank also stops listening when it has made all its calls.
    take_calls();
    for (const int rank : gone) {
      if (sockets_[rank]) continue;
      throw Error(ErrorCode::Aborted,
                  concat("rank ", rank, " (", peers[rank].host, ") was lost during the start"));
    }
    return unconnected().empty();
  }

  void greet(int rank, OwnedDescriptor socket, const std::string& secret) {
    if (!is_own_user(socket)) {
      throw Error(ErrorCode::Aborted,
                  concat("rank ", rank, " belongs to another user than rank ", rank_,
                         ", but the ranks of a host must have the same"));
    }
    const std::string bytes = greeting(secret, rank_);
    if (send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes))
      sockets_[rank] = std::move(socket);
  }

  void take_calls() {
    while (true) {
      OwnedDescriptor caller(
          accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!caller && errno == EAGAIN) break;
      if (!caller) throw_socket_error("accept");
      keep_from_forks(caller.get());
      if (is_own_user(caller)) callers_.push_back(std::move(caller));
    }
    callers_.remove_if([this](OwnedDescriptor& caller) { return hear(caller); });
  }

  // False if the caller has yet to speak. A greeting is too short to arrive in parts.
  bool hear(OwnedDescriptor& caller) {
    std::string bytes = greeting(own_.secret, 0);
    const ssize_t length = recv(caller.get(), bytes.data(), bytes.size(), 0);
    if (length < 0 && errno == EAGAIN) return false;
    if (length != std::ssize(bytes) || !bytes.starts_with(own_.secret)) return true;
    int rank = 0;
    std::memcpy(&rank, &bytes[own_.secret.size()], sizeof(rank));
    if (rank > rank_ && rank < std::ssize(sockets_) && !sockets_[rank])
      sockets_[rank] = std::move(caller);
    return true;
  }

  const Address own_{"halay-" + random_token(), random_token()};
  const OwnedDescriptor listener_ = make_socket();
  int rank_ = 0;
  std::vector<OwnedDescriptor> sockets_;  // By rank.
  std::list<OwnedDescriptor> callers_;    // They have not said who they are.
  // A call to a rank above this one only shows that it is still there.
  Clock::time_point next_probe_ = Clock::now() + kBetweenProbes;
};

}  // namespace

std::unique_ptr<Endpoint> open_endpoint(int size) {
  if (const auto problem = lack_of_descriptors(size + 5)) throw Error(ErrorCode::Aborted, *problem);
  return std::make_unique<SocketEndpoint>();
}

}  // namespace halay::sockets
