#include "launcher/base/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <memory>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"

namespace halay::launcher {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using SocketAddress = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// Null unless both are numeric.
SocketAddress socket_address(const std::string& address, const std::string& port) {
  addrinfo hints{}, *list = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  const bool is_found = getaddrinfo(address.c_str(), port.c_str(), &hints, &list) == 0;
  return {is_found ? list : nullptr, freeaddrinfo};
}

}  // namespace

Listener listen_on_network() {
  for (const int family : {AF_INET6, AF_INET}) {
    Descriptor own(socket(family, SOCK_STREAM | kSocketFlags, 0));
    if (!own) continue;
    const int no = 0;
    setsockopt(own.get(), IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
    sockaddr_in6 address{};  // The port is at the same place for both families.
    socklen_t size = sizeof(address);
    if (listen(own.get(), SOMAXCONN) == 0 &&
        getsockname(own.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0) {
      return {std::move(own), std::to_string(ntohs(address.sin6_port))};
    }
  }
  throw Failure(EXIT_FAILURE, "cannot open a port: " + system_reason());
}

Listener listen_locally(int type) {
  Descriptor own(socket(AF_UNIX, type | kSocketFlags, 0));
  const std::string name = "halayrun-" + random_word();
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t size =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  if (!own || bind(own.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      listen(own.get(), SOMAXCONN) != 0) {
    throw Failure(EXIT_FAILURE, "cannot open a socket: " + system_reason());
  }
  return {std::move(own), name};
}

Descriptor accept_from(const Listener& listener) {
  return Descriptor(accept4(listener.socket.get(), nullptr, nullptr, kSocketFlags));
}

Descriptor start_connecting(const std::string& address, const std::string& port,
                            const std::string& source) {
  const SocketAddress to = socket_address(address, port), from = socket_address(source, "0");
  if (!to) {
    errno = EINVAL;
    return Descriptor();
  }
  Descriptor own(socket(to->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (own && from && bind(own.get(), from->ai_addr, from->ai_addrlen) != 0) return Descriptor();
  if (own && connect(own.get(), to->ai_addr, to->ai_addrlen) != 0 && errno != EINPROGRESS)
    return Descriptor();
  return own;
}

int connection_error(const Descriptor& socket) {
  pollfd ready{socket.get(), POLLOUT, 0};
  int error = socket ? EINPROGRESS : EBADF;
  socklen_t size = sizeof(error);
  if (poll(&ready, 1, 0) > 0) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

Descriptor connect_locally(const std::string& name) {
  Descriptor own(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t size = offsetof(sockaddr_un, sun_path) + 1 +
                           name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  // This waits while the listener's queue is full.
  if (connect(own.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      peer_of(own).uid != geteuid()) {
    return Descriptor();
  }
  own.stop_blocking();
  return own;
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = static_cast<gid_t>(-1)};
  socklen_t size = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace halay::launcher
