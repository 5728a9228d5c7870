#include "launcher/supervise/runtime_socket.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

#include "launcher/base/process.h"
#include "runtime/core/processes.h"

namespace halay::launcher {

RuntimeSocket::RuntimeSocket(const char* variable, pid_t owner)
    : listener_(listen_locally(SOCK_SEQPACKET)), owner_(owner) {
  setenv(variable, listener_.name.c_str(), 1);
}

void RuntimeSocket::watch(Poller& poller) const {
  poller.watch(listener_.socket.get());
  poller.watch(connection_.get(), unsent_.empty() ? POLLIN : POLLIN | POLLOUT);
}

std::vector<StringList> RuntimeSocket::receive() {
  std::vector<StringList> notices;
  const auto read_all = [&] {
    for (std::string text; !(text = connection_.read_some()).empty();) {
      const std::size_t space = std::min(text.find(' '), text.size());
      notices.push_back({text.substr(0, space), text.substr(std::min(space + 1, text.size()))});
    }
  };
  read_all();
  for (int turn = 0; turn < 32; ++turn) {
    Descriptor socket = accept_from(listener_);
    if (!socket) break;
    const ucred peer = peer_of(socket);
    // A process that has ended already has no ancestors any more, but its user is known.
    const bool is_known =
        status_of(peer.pid).parent == 0 && peer.pid != 0
            ? peer.uid == geteuid()
            : peer.pid == owner_ || std::ranges::count(ancestors_of(peer.pid), owner_) > 0;
    if (!is_known || (connection_ && process() != 0)) continue;
    connection_ = std::move(socket);
    process_ = peer.pid;
    unsent_.clear();
    read_all();
    if (!failure_.empty()) send(failure_);
  }
  flush();
  return notices;
}

pid_t RuntimeSocket::process() const {
  if (process_ != 0 && !status_of(process_).is_alive()) {
    remove_openmp_file(process_);  // A script may have been its parent.
    process_ = 0;                  // Its number may be reused.
  }
  return process_;
}

void RuntimeSocket::tell_of_failure(const std::string& text) {
  if (!failure_.empty()) return;
  failure_ = "failure " + text;
  send(failure_);
}

void RuntimeSocket::send(std::string message) {
  unsent_.push_back(std::move(message));
  flush();
}

void RuntimeSocket::flush() {
  for (; !unsent_.empty(); unsent_.pop_front()) {
    const std::string& next = unsent_.front();
    if (::send(connection_.get(), next.data(), next.size(), MSG_NOSIGNAL) < 0 && errno == EAGAIN)
      return;
  }
}

}  // namespace halay::launcher
