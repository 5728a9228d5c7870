#include "launcher/base/descriptor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "launcher/base/failure.h"

namespace halay::launcher {

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

void Descriptor::stop_blocking() const {
  fcntl(number_, F_SETFL, fcntl(number_, F_GETFL) | O_NONBLOCK);
}

std::string Descriptor::read_some() {
  if (number_ < 0) return {};
  std::array<char, std::size_t{1} << 16> buffer;
  ssize_t count = read(number_, buffer.data(), buffer.size());
  // A socket of packets whose peer has left some unread says so first, and then gives its own.
  if (count < 0 && errno == ECONNRESET) count = read(number_, buffer.data(), buffer.size());
  if (count > 0) return {buffer.data(), static_cast<std::size_t>(count)};
  // A terminal ends with EIO.
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) *this = Descriptor();
  return {};
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(file, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd room{file, POLLOUT, 0};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw Failure(EXIT_FAILURE, "cannot make a pipe: " + system_reason());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Pipe make_socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw Failure(EXIT_FAILURE, "cannot make a socket: " + system_reason());
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

}  // namespace halay::launcher
