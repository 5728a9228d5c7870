#include "runtime/core/supervisor_link.h"

#include <halay/error.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/core/processes.h"
#include "support/environment.h"
#include "support/value_pieces.h"

namespace halay {
namespace {

constexpr Duration kTimeForNews = std::chrono::milliseconds(500);

constexpr std::size_t kLongestNotice = 4000;

struct SupervisorLink {
  const int supervisor = connect_to_launcher(variable(kSupervisorSocket));
  const int observer = connect_to_launcher(variable(kObserverSocket));
  const pid_t owner = getpid();  // A fork must not speak for the rank, nor take its messages.

  std::mutex mutex;  // Guards the rest.
  bool is_open = supervisor >= 0;
  std::optional<std::string> failure;
  Clock::time_point heard_at;
  std::uint64_t messages = 0;
  std::map<std::string, std::optional<std::string>> values;  // Of the keys that are watched.
  PieceCollector pieces;
  std::string buffer = std::string(2 * kPieceBytes, '\0');

  void receive() {
    while (is_open) {
      const ssize_t length = recv(supervisor, buffer.data(), buffer.size(), 0);
      if (length < 0 && errno == ECONNRESET) continue;  // The supervisor's last messages follow.
      is_open = length > 0 || (length < 0 && errno == EAGAIN);
      if (length <= 0) return;
      ++messages;
      take({buffer.data(), static_cast<std::size_t>(length)});
    }
  }

  void take(std::string_view message) {
    const std::string_view text = message.substr(message.find(' ') + 1);
    if (message.starts_with("failure ")) {
      failure.emplace(text);
      heard_at = Clock::now();
    } else if (std::optional<KeyAndValue> whole = pieces.take(text)) {
      const auto entry = values.find(whole->key);
      if (entry != values.end()) entry->second = std::move(whole->value);
    }
  }
};

SupervisorLink& supervisor_link() {
  static auto* const instance = new SupervisorLink;  // Never destroyed: exit handlers use it.
  return *instance;
}

[[noreturn]] void throw_unsupervised() {
  throw Error(ErrorCode::Aborted, "halayrun cannot be reached");
}

std::string make_notice(std::string_view kind, std::string_view text) {
  std::string notice(kind);
  if (!text.empty()) (notice += ' ') += text.substr(0, kLongestNotice);
  return notice;
}

// It waits if the socket is full.
void send_surely(const std::string& notice) {
  while (is_supervised()) {
    const int socket = supervisor_link().supervisor;
    if (send(socket, notice.data(), notice.size(), MSG_NOSIGNAL) >= 0) return;
    if (errno != EAGAIN && errno != EINTR) break;
    pollfd room{socket, POLLOUT, 0};
    poll(&room, 1, /*timeout=*/100);
  }
  throw_unsupervised();
}

}  // namespace

int connect_to_launcher(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  if (name.empty() || name.size() >= sizeof(address.sun_path)) return -1;
  const char* end = std::ranges::copy(name, address.sun_path + 1).out;
  const int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  const auto size = static_cast<socklen_t>(end - reinterpret_cast<char*>(&address));
  if (connect(own, reinterpret_cast<sockaddr*>(&address), size) == 0) return own;
  close(own);
  return -1;
}

void tell_launcher(std::string_view kind, std::string_view text) noexcept {
  if (supervisor_link().owner != getpid()) return;
  const std::string notice = make_notice(kind, text);
  for (const int listener : {supervisor_link().supervisor, supervisor_link().observer}) {
    if (listener >= 0) send(listener, notice.data(), notice.size(), MSG_NOSIGNAL);
  }
}

void send_to_launcher(std::string_view kind, std::string_view text) {
  send_surely(make_notice(kind, text));
}

void tell_supervisor_in_handler(std::string_view notice) noexcept {
  send(supervisor_link().supervisor, notice.data(), notice.size(), MSG_NOSIGNAL);
}

std::uint64_t count_news() {
  SupervisorLink& link = supervisor_link();
  if (link.owner != getpid()) return 0;
  const std::scoped_lock lock(link.mutex);
  link.receive();
  return link.messages;
}

void await_news(Duration limit) {
  pollfd news{supervisor_link().supervisor, POLLIN, 0};
  poll(&news, 1, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(limit).count()));
}

bool is_supervised() {
  SupervisorLink& link = supervisor_link();
  if (link.owner != getpid()) return false;
  const std::scoped_lock lock(link.mutex);
  link.receive();
  return link.is_open;
}

pid_t find_supervisor() {
  for (const pid_t pid : ancestors_of(getpid())) {
    if (!process_variable(pid, kBriefingVariable).empty()) return pid;
  }
  return 0;
}

std::optional<std::string> failure_of_job(Duration age) {
  SupervisorLink& link = supervisor_link();
  if (link.owner != getpid()) return std::nullopt;
  const std::scoped_lock lock(link.mutex);
  link.receive();
  return Clock::now() - link.heard_at >= age ? link.failure : std::nullopt;
}

void require_live_job() {
  if (const auto failure = failure_of_job(kTimeForNews)) throw Error(ErrorCode::Aborted, *failure);
}

void await_cause_of_break(Clock::time_point first_break) {
  tell_launcher("broken");
  while (is_supervised() && !failure_of_job() && Clock::now() < first_break + kTimeForNews)
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
}

void set_in_launcher(const std::string& key, const std::string& value) {
  for (const std::string& piece : cut_into_pieces(key, value)) send_surely("set " + piece);
}

std::optional<std::string> find_in_launcher(const std::string& key) {
  if (!is_supervised()) throw_unsupervised();
  SupervisorLink& link = supervisor_link();
  {
    const std::scoped_lock lock(link.mutex);
    const auto [entry, is_new] = link.values.try_emplace(key);
    if (!is_new) return entry->second;
  }
  send_surely("watch " + key);
  return std::nullopt;
}

}  // namespace halay
