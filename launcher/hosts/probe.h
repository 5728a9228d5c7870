#pragma once

// The check of each host before a job starts: that it has this version of Halay, and can connect
// back. The job would run into the same faults, but would report neither the host nor the cause.

#include <map>
#include <memory>
#include <optional>

#include "launcher/base/process.h"
#include "launcher/base/sockets.h"
#include "launcher/base/strings.h"
#include "launcher/hosts/host_list.h"
#include "launcher/hosts/network.h"

namespace halay::launcher {

/// How to reach the other hosts.
struct Login {
  Command shell;  ///< ssh or srun, with its options.
  bool is_srun = false;
  /// The login goes on as the host's daemon, which reads the probe's arguments as its first line.
  bool stays = false;

  /// What runs `halayrun ARGUMENTS...` on `host`, after it has shown its version.
  Command command(const std::string& host, const StringList& arguments) const;

  Command daemon_command(const std::string& host) const {
    return command(host, {"--daemon", host});
  }
};

struct HostProbe;

/// The check of one other host. No call blocks.
class HostCheck {
 public:
  /// The host will connect to `listener`, whose queue the caller keeps empty. Throws Failure.
  HostCheck(const std::string& host, Login login, const Listener& listener, Duration limit);
  ~HostCheck();

  const std::string& host() const;
  void watch(Poller& poller) const;

  /// The host's answer, once it is there. Throws Failure if the host is unfit or overdue.
  std::optional<HostNetwork> advance();

  /// After the answer: the login that stays.
  std::unique_ptr<CapturedProcess> take_daemon();

 private:
  Login login_;
  Duration limit_;
  std::unique_ptr<HostProbe> probe_;
};

/// The network of a job on `hosts`, for use_network. Throws Failure, naming the host at fault.
StringList agree_on_network(const std::vector<HostNetwork>& hosts, const StringList& interfaces,
                            bool for_ucx);

struct ProbedHosts {
  StringList network;  ///< For use_network.
  /// The logins that stay, by host. There is none for this host.
  std::map<std::string, std::unique_ptr<CapturedProcess>> daemons;
};

/// Throws Failure, naming the hosts at fault.
ProbedHosts probe_hosts(const std::vector<Host>& hosts, const Login& login,
                        const StringList& interfaces, Duration limit);

/// `halayrun --probe PORT ADDRESS...`, which probe_hosts runs on each host. `for_ucx`, it also
/// tries out the addresses that UCX would use.
void answer_probe(const StringList& arguments, bool for_ucx = false);

/// Prints a line that find_fact() knows among those of login scripts, which may print anything.
void print_fact(const StringList& fact);

/// Empty if `line` is another.
StringList find_fact(const std::string& line);

}  // namespace halay::launcher
