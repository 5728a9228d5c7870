#include "runtime/transport/socket/stream.h"

#include <halay/error.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

namespace halay::sockets {
namespace {

bool is_passing(int error) {
  return error == EAGAIN || error == EINTR || error == ENOBUFS || error == ENOMEM;
}

}  // namespace

MessageStream::MessageStream(OwnedDescriptor socket, int poller, int key)
    : socket_(std::move(socket)), poller_(poller), key_(key) {
  if (!socket_ || change_interest(EPOLL_CTL_ADD)) return;
  throw Error(ErrorCode::Aborted,
              "epoll_ctl failed for a Unix socket: " + std::generic_category().message(errno));
}

// Only adding can fail, since it takes memory.
bool MessageStream::change_interest(int operation) {
  epoll_event wanted{.events = awaits_room_ ? EPOLLIN | EPOLLOUT : EPOLLIN, .data = {.fd = key_}};
  return epoll_ctl(poller_, operation, socket_.get(), &wanted) == 0;
}

std::uint64_t MessageStream::queue(int tag, std::span<const std::byte> message) {
  outgoing_.push_back(
      {{static_cast<std::uint32_t>(tag), static_cast<std::uint32_t>(message.size())}, 0, message});
  return sent_ + outgoing_.size() - 1;
}

void MessageStream::withdraw(std::uint64_t number) {
  if (has_sent(number) || cannot_send_) return;
  Outgoing& message = outgoing_[number - sent_];
  if (message.header_written == 0) {
    message.header_written = sizeof(Header);
  } else {
    message.copy.assign(message.rest.begin(), message.rest.end());
  }
  message.rest = message.copy;
}

void MessageStream::write() {
  write_queued();
  const bool awaits_room = !outgoing_.empty();
  if (std::exchange(awaits_room_, awaits_room) != awaits_room && !has_ended_)
    change_interest(EPOLL_CTL_MOD);
}

void MessageStream::write_queued() {
  while (!outgoing_.empty() && !cannot_send_) {
    Outgoing& message = outgoing_.front();
    const std::size_t header_left = sizeof(Header) - message.header_written;
    if (header_left + message.rest.size() == 0) {
      outgoing_.pop_front();
      ++sent_;
      continue;
    }
    std::array<iovec, 2> parts{
        {{reinterpret_cast<char*>(&message.header) + message.header_written, header_left},
         {const_cast<std::byte*>(message.rest.data()), message.rest.size()}}};
    msghdr both{};
    both.msg_iov = parts.data();
    both.msg_iovlen = parts.size();
    const ssize_t written = sendmsg(socket_.get(), &both, MSG_NOSIGNAL);
    if (written < 0) {
      cannot_send_ = !is_passing(errno);
      return;
    }
    const std::size_t of_header = std::min<std::size_t>(written, header_left);
    message.header_written += of_header;
    message.rest = message.rest.subspan(written - of_header);
  }
}

bool MessageStream::fill(std::span<std::byte> room) {
  while (filled_ < room.size()) {
    const ssize_t length = recv(socket_.get(), &room[filled_], room.size() - filled_, 0);
    if (length <= 0) {
      if (length == 0 || !is_passing(errno)) close();
      return false;
    }
    filled_ += length;
  }
  filled_ = 0;
  return true;
}

std::optional<Arrival> MessageStream::read() {
  if (has_ended_) return std::nullopt;
  if (!incoming_) {
    if (!fill(std::as_writable_bytes(std::span(&header_, 1)))) return std::nullopt;
    incoming_ = Arrival::with_room(static_cast<int>(header_.tag), header_.length);
  }
  if (!fill({incoming_->bytes.get(), incoming_->length})) return std::nullopt;
  return std::exchange(incoming_, std::nullopt);
}

void MessageStream::close() {
  if (socket_ && !has_ended_) change_interest(EPOLL_CTL_DEL);
  has_ended_ = true;
  cannot_send_ = true;
  if (socket_) shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace halay::sockets
