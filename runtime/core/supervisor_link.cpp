#include "runtime/core/supervisor_link.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <mutex>

#include "support/environment.h"

namespace halay {
namespace {

constexpr std::size_t kLongestNotice = 4000;

int connect_to(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (name.empty() || name.size() >= sizeof(address.sun_path)) return -1;
  const char* end = std::ranges::copy(name, address.sun_path + 1).out;
  const int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  const auto size = static_cast<socklen_t>(end - reinterpret_cast<char*>(&address));
  if (connect(own, reinterpret_cast<sockaddr*>(&address), size) == 0) return own;
  close(own);
  return -1;
}

struct SupervisorLink {
  const int supervisor = connect_to(variable(kSupervisorSocket));
  const int observer = connect_to(variable(kObserverSocket));
  const pid_t owner = getpid();  // A fork must not speak for the rank, nor take its messages.

  std::mutex mutex;  // Guards the rest.
  bool is_open = supervisor >= 0;
  std::optional<std::string> failure;
  Clock::time_point heard_at;

  void receive() {
    if (!is_open || failure) return;
    std::array<char, kLongestNotice> text;
    const ssize_t length = recv(supervisor, text.data(), text.size(), 0);
    is_open = length > 0 || (length < 0 && errno == EAGAIN);
    if (length <= 0) return;
    failure.emplace(text.data(), length);
    heard_at = Clock::now();
  }
};

SupervisorLink& supervisor_link() {
  static auto* const instance = new SupervisorLink;  // Never destroyed: exit handlers use it.
  return *instance;
}

}  // namespace

void tell_launcher(std::string_view kind, std::string_view text) noexcept {
  if (supervisor_link().owner != getpid()) return;
  std::string notice(kind);
  if (!text.empty()) (notice += ' ') += text.substr(0, kLongestNotice);
  for (const int listener : {supervisor_link().supervisor, supervisor_link().observer}) {
    if (listener >= 0) send(listener, notice.data(), notice.size(), MSG_NOSIGNAL);
  }
}

bool is_supervised() {
  SupervisorLink& link = supervisor_link();
  if (link.owner != getpid()) return false;
  const std::scoped_lock lock(link.mutex);
  link.receive();
  return link.is_open;
}

std::optional<std::string> failure_of_job(Duration age) {
  SupervisorLink& link = supervisor_link();
  if (link.owner != getpid()) return std::nullopt;
  const std::scoped_lock lock(link.mutex);
  link.receive();
  return Clock::now() - link.heard_at >= age ? link.failure : std::nullopt;
}

}  // namespace halay
