#include "launcher/hosts/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>

#include "launcher/base/failure.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

template <typename Range, typename Value>
bool holds(const Range& range, const Value& value) {
  return std::ranges::find(range, value) != range.end();
}

bool is_own(const Address& address) {
  static const std::vector<Interface> own = own_interfaces();
  return address.is_loopback() || std::ranges::count(own, address, &Interface::address) > 0;
}

std::string describe(const std::vector<Interface>& interfaces) {
  StringList parts;
  for (const Interface& interface : interfaces)
    parts.push_back(concat(interface.name, ' ', interface.address.text(), '/', interface.prefix));
  return parts.empty() ? "only loopback" : join(parts, ", ");
}

Failure missing_interface(const std::string& host, const StringList& wanted,
                          const std::vector<Interface>& own) {
  return {EXIT_FAILURE,
          concat("no common network interface: ", host, " has no ", join(wanted, " or "),
                 " that is up and leads to other hosts. It has ", describe(own), '.')};
}

void require_route_to_launcher(const HostNetwork& host, const std::vector<Interface>& launcher) {
  if (host.is_launcher || !host.sources.empty()) return;
  throw Failure(
      EXIT_FAILURE,
      concat("no common network interface: ", host.host, " (", describe(host.interfaces),
             ") cannot connect to this host (", describe(launcher), "): ", host.reason,
             ".\nA job needs TCP between all hosts, on any port. Check the routes and the "
             "firewalls."));
}

// An address that several hosts have, such as that of docker0, leads each of them to itself.
std::set<std::string> subnets_of_all(const std::vector<HostNetwork>& hosts,
                                     const std::vector<Interface>& launcher) {
  std::map<std::string, std::set<Address>> addresses;
  for (const HostNetwork& host : hosts) {
    std::map<std::string, Address> first;
    for (const Interface& interface : host.interfaces)
      first.emplace(interface.subnet(), interface.address);
    for (const Interface& interface : launcher) {
      if (holds(host.missed, interface.address)) first.erase(interface.subnet());
    }
    for (const auto& [subnet, address] : first) addresses[subnet].insert(address);
  }
  std::set<std::string> subnets;
  for (const auto& [subnet, members] : addresses) {
    if (members.size() == hosts.size()) subnets.insert(subnet);
  }
  return subnets;
}

// As UCX names them: "mlx5_0:1".
StringList active_rdma_ports() {
  StringList ports;
  std::error_code missing;
  for (const auto& card : std::filesystem::directory_iterator("/sys/class/infiniband", missing)) {
    for (const auto& port : std::filesystem::directory_iterator(card.path() / "ports", missing)) {
      std::string number, state;
      std::ifstream(port.path() / "state") >> number >> state;
      if (state == "ACTIVE")
        ports.push_back(
            concat(card.path().filename().string(), ':', port.path().filename().string()));
    }
  }
  return ports;
}

bool is_on(const StringList& network, const Interface& interface) {
  return holds(network, interface.name) || holds(network, interface.subnet());
}

bool is_known_to_work(const Address& address, const HostNetwork& host,
                      const std::vector<HostNetwork>& hosts) {
  if (!host.is_launcher) return holds(host.sources, address) || holds(host.routed, address);
  return std::ranges::none_of(
      hosts, [&](const HostNetwork& other) { return holds(other.missed, address); });
}

}  // namespace

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> out{};
  inet_ntop(is_ipv6 ? AF_INET6 : AF_INET, bytes.data(), out.data(), out.size());
  return out.data();
}

bool Address::is_loopback() const {
  return is_ipv6 ? text() == "::1" : bytes[0] == 127;
}

std::optional<Address> parse_address(std::string_view text) {
  Address address{.is_ipv6 = text.find(':') != std::string::npos};
  const std::string terminated(text);
  if (terminated.find('\0') != std::string::npos ||
      inet_pton(address.is_ipv6 ? AF_INET6 : AF_INET, terminated.c_str(), address.bytes.data()) !=
          1) {
    return std::nullopt;
  }
  return address;
}

std::optional<Address> address_of(const sockaddr* socket_address) {
  if (socket_address == nullptr) return std::nullopt;
  Address address{.is_ipv6 = socket_address->sa_family == AF_INET6};
  if (address.is_ipv6) {
    std::memcpy(address.bytes.data(),
                &reinterpret_cast<const sockaddr_in6*>(socket_address)->sin6_addr, 16);
  } else if (socket_address->sa_family == AF_INET) {
    std::memcpy(address.bytes.data(),
                &reinterpret_cast<const sockaddr_in*>(socket_address)->sin_addr, 4);
  } else {
    return std::nullopt;
  }
  return address;
}

std::string Interface::subnet() const {
  Address base = address;
  for (int i = 0; i < 16; ++i) base.bytes[i] &= 0xff00 >> std::clamp(prefix - 8 * i, 0, 8);
  return concat(base.text(), '/', prefix);
}

std::vector<Interface> own_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const auto address = address_of(entry->ifa_addr), mask = address_of(entry->ifa_netmask);
    if (!address || !mask || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    if (address->is_ipv6 && address->text().starts_with("fe80:")) continue;
    int prefix = 0;
    for (const unsigned char byte : mask->bytes) prefix += std::popcount(byte);
    interfaces.push_back({entry->ifa_name, *address, prefix});
  }
  return interfaces;
}

const Interface* entry_for_ucx(const std::vector<Interface>& own, const std::string& device) {
  const Interface* first = nullptr;
  for (const Interface& entry : own) {
    if (entry.name != device) continue;
    if (!entry.address.is_ipv6) return &entry;
    if (first == nullptr) first = &entry;
  }
  return first;
}

bool has_other_subnet(const std::vector<Interface>& own, const Interface& entry) {
  return std::ranges::any_of(own, [&](const Interface& other) {
    return other.device() == entry.device() && other.subnet() != entry.subnet();
  });
}

bool is_this_host(const std::string& name) {
  if (const auto address = parse_address(name)) return is_own(*address);
  static const std::string own = lower_case(machine_name());
  const std::string given = lower_case(name);
  return given == "localhost" || given == own || given == own.substr(0, own.find('.'));
}

bool resolves_to_this_host(const std::string& name) {
  if (is_this_host(name)) return true;
  addrinfo* list = nullptr;
  if (getaddrinfo(name.c_str(), nullptr, nullptr, &list) != 0) return false;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = address_of(entry->ai_addr); address && is_own(*address)) return true;
  }
  return false;
}

StringList choose_network(const std::vector<HostNetwork>& hosts,
                          const std::vector<Interface>& launcher, const StringList& wanted) {
  for (const HostNetwork& host : hosts) {
    require_route_to_launcher(host, launcher);
    const auto is_wanted = [&](const Interface& own) { return holds(wanted, own.name); };
    if (!wanted.empty() && std::ranges::none_of(host.interfaces, is_wanted))
      throw missing_interface(host.host, wanted, host.interfaces);
  }
  if (!wanted.empty()) return wanted;
  std::set<std::string> subnets = subnets_of_all(hosts, launcher);
  if (!subnets.empty()) return {subnets.begin(), subnets.end()};

  // There are routers between the hosts.
  for (const HostNetwork& host : hosts) {
    for (const Interface& interface : host.interfaces) {
      const auto has_missed = [&](const HostNetwork& other) {
        return holds(other.missed, interface.address);
      };
      if (host.is_launcher ? std::ranges::none_of(hosts, has_missed)
                           : holds(host.sources, interface.address)) {
        subnets.insert(interface.subnet());
      }
    }
  }
  return {subnets.begin(), subnets.end()};
}

StringList narrow_for_ucx(StringList network, const std::vector<HostNetwork>& hosts,
                          const std::vector<Interface>& launcher) {
  if (hosts.size() < 2 || any_is_set({"UCX_NET_DEVICES"}) || !active_rdma_ports().empty())
    return network;
  const std::set<std::string> shared = subnets_of_all(hosts, launcher);
  for (const HostNetwork& host : hosts) {
    for (const Interface& chosen : host.interfaces) {
      if (!is_on(network, chosen)) continue;
      const Interface* used = entry_for_ucx(host.interfaces, chosen.device());
      if (used != nullptr &&
          (!has_other_subnet(host.interfaces, *used) || shared.contains(used->subnet()) ||
           is_known_to_work(used->address, host, hosts))) {
        continue;
      }
      std::erase(network, chosen.name);
      std::erase(network, chosen.subnet());
      const auto has_some = [&](const HostNetwork& each) {
        return std::ranges::any_of(each.interfaces,
                                   [&](const Interface& own) { return is_on(network, own); });
      };
      if (std::ranges::all_of(hosts, has_some)) continue;
      const std::string cause =
          used == nullptr ? concat(chosen.device(), " has only aliases, which UCX does not use")
                          : concat("UCX uses only the first address of ", chosen.device(),
                                   ", and not all hosts can reach ", used->address.text());
      throw Failure(EXIT_FAILURE,
                    concat("a job without MPI cannot use the network of ", host.host, " (",
                           describe(host.interfaces), "): ", cause,
                           ".\nMake the shared address the first of its interface, or use --mpi. "
                           "Setting UCX_NET_DEVICES skips this check."));
    }
  }
  return network;
}

void use_network(const StringList& wanted, bool has_mpi) {
  if (wanted.empty()) return;
  const std::vector<Interface> own = own_interfaces();
  StringList names, devices;
  for (const Interface& interface : own) {
    if (!is_on(wanted, interface)) continue;
    if (!holds(names, interface.name)) names.push_back(interface.name);
    if (!holds(devices, interface.device())) devices.push_back(interface.device());
  }
  if (names.empty()) throw missing_interface("its host", wanted, own);
  if (!has_mpi) {
    // UCX has one list for all of its transports, and the choice is only meant for TCP.
    append(devices, active_rdma_ports());
    setenv("UCX_NET_DEVICES", join(devices, ",").c_str(), 0);
  } else if (!any_is_set({"OMPI_MCA_btl_tcp_if_exclude"})) {
    setenv("OMPI_MCA_btl_tcp_if_include", join(names, ",").c_str(), 0);
  }
  setenv("NCCL_SOCKET_IFNAME", ('=' + join(names, ",")).c_str(), 0);  // '=' rules out prefixes.
}

}  // namespace halay::launcher
