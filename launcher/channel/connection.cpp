#include "launcher/channel/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>

namespace halay::launcher {
namespace {

// The kind, and the length in network order.
constexpr std::size_t kHeaderBytes = 1 + sizeof(std::uint32_t);

}  // namespace

StringList Message::words() const {
  StringList words = kind == Kind::Words ? unpack(bytes) : StringList();
  words.resize(std::max<std::size_t>(words.size(), 3));
  return words;
}

Connection::Connection(Descriptor socket) : socket_(std::move(socket)) {
  const int yes = 1;
  if (socket_) setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
}

void Connection::send(const Message& message) {
  if (!socket_) return;
  const std::uint32_t length = htonl(message.bytes.size());
  unsent_ += static_cast<char>(message.kind);
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof(length));
  unsent_ += message.bytes;
  flush();
}

// After an error, what has arrived can still be read. The end of that closes the socket.
void Connection::flush() {
  if (unsent_.empty()) return;
  const ssize_t count = ::send(socket_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count >= 0) {
    unsent_.erase(0, count);
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent_.clear();
    shutdown(socket_.get(), SHUT_WR);
  }
}

void Connection::watch(Poller& poller) const {
  poller.watch(socket_.get(), unsent_.empty() ? POLLIN : POLLIN | POLLOUT);
}

std::vector<Message> Connection::exchange() {
  flush();
  unread_ += socket_.read_some();
  std::vector<Message> messages;
  std::string_view rest = unread_;
  while (rest.size() >= kHeaderBytes) {
    std::uint32_t length = 0;
    std::memcpy(&length, rest.data() + 1, sizeof(length));
    length = ntohl(length);
    if (length > kLongestMessage) {
      *this = Connection();
      return messages;
    }
    if (rest.size() < kHeaderBytes + length) break;
    messages.push_back(
        {static_cast<Message::Kind>(rest[0]), std::string(rest.substr(kHeaderBytes, length))});
    rest.remove_prefix(kHeaderBytes + length);
  }
  unread_.erase(0, unread_.size() - rest.size());
  return messages;
}

bool Connection::is_retransmitting() const {
  tcp_info info{};
  socklen_t size = sizeof(info);
  return getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
         (info.tcpi_retransmits > 0 || info.tcpi_probes > 1);
}

}  // namespace halay::launcher
