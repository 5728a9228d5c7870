#include "launcher/job/preparation.h"

#include <fcntl.h>
#include <halay/error.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "launcher/base/failure.h"
#include "launcher/hosts/host_list.h"
#include "launcher/hosts/network.h"

namespace halay::launcher {

long tidy_inheritance() {
  // A socket must not get the number of a closed standard stream. These cannot be used either.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", stream == STDIN_FILENO ? O_WRONLY : O_RDONLY);
  }
  static_cast<void>(std::signal(SIGCHLD, SIG_DFL));
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t before = limit.rlim_cur;
  limit.rlim_cur = std::max(before, std::min<rlim_t>(limit.rlim_max, 8 * kMostRanks));
  setrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<long>(before);
}

Settings read_settings() {
  try {
    return Settings::from_environment();
  } catch (const Error& error) {
    throw Failure(kUsage, error.reason());
  }
}

Ticket ticket_of(const Hub& hub) {
  Ticket ticket = hub.ticket();
  if (ticket.port.empty()) return ticket;
  for (const Interface& interface : own_interfaces())
    ticket.addresses.push_back(interface.address.text());
  return ticket;
}

}  // namespace halay::launcher
