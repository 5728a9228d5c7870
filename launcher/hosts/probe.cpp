#include "launcher/hosts/probe.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <map>
#include <set>
#include <thread>

#include "launcher/base/descriptor.h"
#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/base/sockets.h"
#include "launcher/base/strings.h"
#include "launcher/hosts/network.h"
#include "runtime/core/resources.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kVersionMark = "halayrun ", kFactMark = "halayrun-found ";

// The end of what ssh or the host has said.
std::string last_lines(const std::string& output) {
  StringList lines = split(output, "\r\n");
  lines.erase(lines.begin(), lines.end() - std::min<std::ptrdiff_t>(std::ssize(lines), 3));
  return lines.empty() ? "" : "\n  " + join(lines, "\n  ");
}

}  // namespace

struct HostProbe {
  std::string host;
  std::unique_ptr<CapturedProcess> process;
  Clock::time_point start = Clock::now();

  // The login's exit code, or 0 once one that stays has answered.
  std::optional<int> advance(const Login& login) const {
    const std::optional<int> code = process->advance();
    const bool has_answered =
        process->output().find(concat(kFactMark, "probed\n")) != std::string::npos;
    return login.stays && has_answered ? 0 : code;
  }

  // For a login that has ended or is overdue. A daemon prints facts as soon as it has read a line.
  void require_input(const Login& login) const {
    const std::string& output = process->output();
    if (!login.stays || output.find(concat(kVersionMark, HALAY_VERSION)) == std::string::npos ||
        output.find(kFactMark) != std::string::npos) {
      return;
    }
    throw Failure(
        EXIT_FAILURE,
        concat("halayrun has started on ", host, ", but its standard input has not arrived. `",
               login.shell.front(),
               "` must pass that on, which `ssh -n` does not, and no login script may read it.",
               last_lines(output)));
  }
};

namespace {

HostProbe start_probe(const std::string& host, const Login& login, const StringList& arguments) {
  if (!login.stays) {
    StringList words{"--probe"};
    append(words, arguments);
    return {host, std::make_unique<CapturedProcess>(login.command(host, words))};
  }
  HostProbe probe{host, std::make_unique<CapturedProcess>(login.daemon_command(host),
                                                          CapturedProcess::Kind::Lasting)};
  probe.process->send(pack(arguments));
  return probe;
}

HostNetwork read_answer(const HostProbe& host_probe, const Login& login, int code) {
  HostNetwork found{host_probe.host, {}};
  std::string version;
  for (const std::string& line : split(host_probe.process->output(), "\r\n")) {
    if (line.starts_with(kVersionMark)) version = line.substr(kVersionMark.size());
    const StringList fact = find_fact(line);
    // Only MPI needs temporary files.
    if (fact.size() == 2 && fact[0] == "problem" && !login.stays)
      throw Failure(EXIT_FAILURE, concat("on ", host_probe.host, ", ", fact[1]));
    const auto address = fact.size() == 4 ? parse_address(fact[1]) : std::nullopt;
    if (!address) continue;
    if (fact[0] == "interface") {
      found.interfaces.push_back({fact[2], *address, whole_number(fact[3]).value_or(0)});
    } else if (fact[0] == "reached") {
      found.sources.push_back(*address);
    } else if (fact[0] == "routed") {
      found.routed.push_back(*address);
    } else {
      found.missed.push_back(*address);
      found.reason = fact[2];
    }
  }
  if (!version.empty() && version != HALAY_VERSION) {
    throw Failure(EXIT_FAILURE,
                  concat(host_probe.host, " has Halay ", version, ", and this host has ",
                         HALAY_VERSION ". Install one version everywhere."));
  }
  if (code == 0 || code == EXIT_FAILURE) host_probe.require_input(login);
  if (code == 0 && !version.empty()) return found;
  if (code == 0 || code == 126 || code == 127) {
    throw Failure(code == 0 ? EXIT_FAILURE : code,
                  concat(host_probe.host, " cannot run ", own_path(), ". Install Halay",
                         login.stays ? "" : " and its MPI", " at the same path on every host.",
                         last_lines(host_probe.process->output())));
  }
  if (login.is_srun) {
    throw Failure(EXIT_FAILURE, concat("srun cannot start a task on ", host_probe.host, '.',
                                       last_lines(host_probe.process->output())));
  }
  throw Failure(EXIT_FAILURE,
                concat("cannot reach ", host_probe.host, ". `", for_shell(login.shell), ' ',
                       host_probe.host, " true` must work without a password or a question.",
                       last_lines(host_probe.process->output())));
}

// Given two names for one host, two ranks would get the same local rank.
void refuse_duplicate_hosts(const std::vector<HostNetwork>& hosts) {
  std::map<std::set<Address>, std::string> names;
  for (const HostNetwork& host : hosts) {
    std::set<Address> addresses;
    for (const Interface& interface : host.interfaces) addresses.insert(interface.address);
    const auto [other, is_new] = names.emplace(addresses, host.host);
    if (is_new || (addresses.empty() && !host.is_launcher)) continue;
    throw Failure(kUsage, concat(other->second, " and ", host.host,
                                 " have the same addresses. "
                                 "If they are one host, give it one name."));
  }
}

struct ConnectAttempt {
  std::string target;
  Descriptor socket;
  int error = EINPROGRESS;
  std::string source;  // Unless empty, it is not left to the system.
};

ConnectAttempt begin_attempt(const std::string& target, const std::string& port,
                             const std::string& source = {}) {
  Descriptor own = start_connecting(target, port, source);
  const int error = own ? EINPROGRESS : errno;
  return {target, std::move(own), error, source};
}

// UCX's addresses that the system may not choose by itself, since their device has others, and
// the launcher is not in their subnet.
StringList doubtful_sources(const std::vector<Interface>& own, const StringList& targets) {
  StringList sources;
  for (const Interface& entry : own) {
    if (entry_for_ucx(own, entry.name) != &entry || !has_other_subnet(own, entry)) continue;
    const auto is_neighbour = [&](const std::string& target) {
      const std::optional<Address> address = parse_address(target);
      return address && Interface{"", *address, entry.prefix}.subnet() == entry.subnet();
    };
    if (std::ranges::none_of(targets, is_neighbour)) sources.push_back(entry.address.text());
  }
  return sources;
}

// Gives the first connection 5 s, and the others enough to send a lost packet again.
void finish_connecting(std::vector<ConnectAttempt>& attempts) {
  const Clock::time_point start = Clock::now();
  const auto has = [&](int error) {
    return std::ranges::count(attempts, error, &ConnectAttempt::error) > 0;
  };
  while (has(EINPROGRESS) && Clock::now() - start < (has(0) ? 1500ms : 5000ms)) {
    std::this_thread::sleep_for(2ms);
    for (ConnectAttempt& attempt : attempts) {
      if (attempt.error == EINPROGRESS) attempt.error = connection_error(attempt.socket);
    }
  }
}

}  // namespace

Command Login::command(const std::string& host, const StringList& arguments) const {
  Command halayrun{own_path()};
  append(halayrun, arguments);
  // --version comes first, since a Halay of another version may not understand the arguments.
  const std::string script =
      concat("echo && ", for_shell({own_path(), "--version"}), " && exec ", for_shell(halayrun));
  Command words = shell;
  append(words, is_srun ? StringList{"--nodelist=" + host, "sh", "-c", "cd; " + script}
                        : StringList{host, script});
  return words;
}

HostCheck::HostCheck(const std::string& host, Login login, const Listener& listener, Duration limit)
    : login_(std::move(login)), limit_(limit) {
  StringList arguments{listener.name};
  for (const Interface& interface : own_interfaces()) arguments.push_back(interface.address.text());
  probe_ = std::make_unique<HostProbe>(start_probe(host, login_, arguments));
}

HostCheck::~HostCheck() = default;

const std::string& HostCheck::host() const {
  return probe_->host;
}

void HostCheck::watch(Poller& poller) const {
  probe_->process->watch(poller);
}

std::optional<HostNetwork> HostCheck::advance() {
  if (const std::optional<int> code = probe_->advance(login_))
    return read_answer(*probe_, login_, *code);
  if (Clock::now() - probe_->start < limit_) return std::nullopt;
  probe_->require_input(login_);
  throw Failure(EXIT_FAILURE,
                concat("cannot reach ", host(), ": no answer within ", in_seconds(limit_),
                       ". If it is only slow, raise --start-timeout.",
                       last_lines(probe_->process->output())));
}

std::unique_ptr<CapturedProcess> HostCheck::take_daemon() {
  probe_->process->take_lines();
  return std::move(probe_->process);
}

StringList agree_on_network(const std::vector<HostNetwork>& hosts, const StringList& interfaces,
                            bool for_ucx) {
  const std::vector<Interface> own = own_interfaces();
  refuse_duplicate_hosts(hosts);
  const StringList network = choose_network(hosts, own, interfaces);
  return for_ucx ? narrow_for_ucx(network, hosts, own) : network;
}

ProbedHosts probe_hosts(const std::vector<Host>& hosts, const Login& login,
                        const StringList& interfaces, Duration limit) {
  constexpr std::size_t kAtOnce = 128, kNamed = 8;
  const std::vector<Interface> own = own_interfaces();
  std::vector<HostNetwork> found;
  StringList remote;
  for (const Host& host : hosts) {
    if (!resolves_to_this_host(host.name)) {
      remote.push_back(host.name);
    } else {
      found.push_back({host.name, own, /*is_launcher=*/true});
    }
  }
  refuse_duplicate_hosts(found);
  if (remote.empty()) return {};
  find_program(login.shell.front());

  const Listener listener = listen_on_network();
  ProbedHosts probed;
  std::list<HostCheck> running;
  std::map<std::string, Failure> failures;
  for (auto next = remote.begin(); next != remote.end() || !running.empty();) {
    for (; next != remote.end() && running.size() < kAtOnce; ++next)
      running.emplace_back(*next, login, listener, limit);
    std::this_thread::sleep_for(2ms);
    while (accept_from(listener)) {
    }
    running.remove_if([&](HostCheck& check) {
      try {
        const std::optional<HostNetwork> answer = check.advance();
        if (answer) found.push_back(*answer);
        if (answer && login.stays) probed.daemons.emplace(check.host(), check.take_daemon());
        return answer.has_value();
      } catch (const Failure& failure) {
        failures.emplace(check.host(), failure);
        return true;
      }
    });
  }
  if (failures.empty()) {
    probed.network = agree_on_network(found, interfaces, /*for_ucx=*/login.stays);
    return probed;
  }

  StringList messages;
  for (const auto& [host, failure] : failures) {
    if (messages.size() < kNamed) messages.emplace_back(failure.what());
  }
  if (failures.size() > kNamed) messages.push_back(concat(failures.size(), " hosts have failed."));
  throw Failure(failures.begin()->second.code, join(messages, "\nhalayrun: "));
}

void answer_probe(const StringList& arguments, bool for_ucx) {
  if (const auto problem = lack_of_temporary_space(kLeastTemporaryBytes))
    print_fact({"problem", *problem});
  const std::vector<Interface> own = own_interfaces();
  for (const Interface& interface : own) {
    print_fact(
        {"interface", interface.address.text(), interface.name, std::to_string(interface.prefix)});
  }
  std::vector<ConnectAttempt> attempts;
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    // The user sees the reason of the last failed attempt. Addresses that this host has too, such
    // as that of docker0, go first, since their failure says nothing about the network.
    const bool is_also_here = is_this_host(arguments[i]);
    attempts.insert(is_also_here ? attempts.begin() : attempts.end(),
                    begin_attempt(arguments[i], arguments[0]));
  }
  const StringList targets(arguments.begin() + 1, arguments.end());
  for (const std::string& source : for_ucx ? doubtful_sources(own, targets) : StringList()) {
    for (const std::string& target : targets)
      attempts.push_back(begin_attempt(target, arguments[0], source));
  }
  finish_connecting(attempts);
  for (const ConnectAttempt& attempt : attempts) {
    if (!attempt.source.empty()) {
      if (attempt.error == 0) print_fact({"routed", attempt.source, "", ""});
      continue;
    }
    sockaddr_storage source{};
    socklen_t size = sizeof(source);
    auto* const general = reinterpret_cast<sockaddr*>(&source);
    if (attempt.error == 0 && getsockname(attempt.socket.get(), general, &size) == 0) {
      print_fact({"reached", address_of(general)->text(), "", ""});
    } else {
      errno = attempt.error == EINPROGRESS ? ETIMEDOUT : attempt.error;
      print_fact({"missed", attempt.target, system_reason(), ""});
    }
  }
  print_fact({"probed"});
}

void print_fact(const StringList& fact) {
  write_all(STDOUT_FILENO, concat(kFactMark, pack(fact), '\n'));
}

StringList find_fact(const std::string& line) {
  const std::size_t mark = line.find(kFactMark);
  return mark == std::string::npos ? StringList() : unpack(line.substr(mark + kFactMark.size()));
}

}  // namespace halay::launcher
