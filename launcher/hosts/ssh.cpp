#include "launcher/hosts/ssh.h"

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>

#include "launcher/base/failure.h"
#include "launcher/hosts/network.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

constexpr std::string_view kIpv6Mark = "ipv6--";

}  // namespace

std::string name_for_mpirun(const std::string& host) {
  if (is_this_host(host)) return "localhost";
  if (host.find(':') == std::string::npos) return host;
  std::string name = host;
  std::ranges::replace(name, ':', '-');
  return concat(kIpv6Mark, name);
}

std::string agent_for_mpirun(const Command& ssh) {
  const std::string path = own_path();
  if (path.find_first_of(" :\"$`\\\n") != std::string::npos) {
    throw Failure(kUsage,
                  concat("mpirun cannot reach other hosts through ", quote(path),
                         "; install Halay under a path without spaces, colons, quotes or $"));
  }
  return path + " --agent " + pack(ssh);
}

void run_agent(const StringList& arguments) {
  Command command = unpack(arguments.at(0));
  std::string host = arguments.at(1);
  if (host.starts_with(kIpv6Mark)) {
    host.erase(0, kIpv6Mark.size());
    std::ranges::replace(host, '-', ':');
  }
  command.push_back(host);
  command.insert(command.end(), arguments.begin() + 2, arguments.end());
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // mpirun does not end an ssh that hangs.
  execute(std::move(command));
}

}  // namespace halay::launcher
