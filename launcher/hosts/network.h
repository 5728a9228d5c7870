#pragma once

#include <sys/socket.h>

#include <array>
#include <compare>

#include "launcher/base/strings.h"

namespace halay::launcher {

struct Address {
  bool is_ipv6 = false;
  std::array<unsigned char, 16> bytes{};

  std::string text() const;
  bool is_loopback() const;
  auto operator<=>(const Address&) const = default;
};

std::optional<Address> parse_address(std::string_view text);

/// Nothing for a family other than IP.
std::optional<Address> address_of(const sockaddr* socket_address);

struct Interface {
  std::string name;
  Address address;
  int prefix = 0;

  /// "10.1.0.0/16"
  std::string subnet() const;

  /// "eth0", also for an alias such as "eth0:1".
  std::string device() const { return name.substr(0, name.find(':')); }
};

/// One entry for each address by which another host might reach this one.
std::vector<Interface> own_interfaces();

/// The entry of `device` that UCX listens on, whatever others there are: its first with IPv4, or
/// else its first. UCX knows no aliases, so there may be none.
const Interface* entry_for_ucx(const std::vector<Interface>& own, const std::string& device);

/// Whether the device of `entry` is also in another subnet.
bool has_other_subnet(const std::vector<Interface>& own, const Interface& entry);

/// Whether `name` means this host, as far as that is known without asking anyone.
bool is_this_host(const std::string& name);

/// The same, with a look-up of the name, as mpirun makes it.
bool resolves_to_this_host(const std::string& name);

/// What a host has found out about its connections.
struct HostNetwork {
  std::string host;
  std::vector<Interface> interfaces;
  bool is_launcher = false;
  std::vector<Address> sources{};  ///< Its addresses from which it has reached the launcher.
  std::vector<Address> missed{};   ///< The launcher's addresses that it has not reached.
  std::vector<Address> routed{};   ///< Like `sources`, but only when it was told to use them.
  std::string reason = "it has no address";  ///< Why the last of those failed.
};

/// Where `hosts` are to talk: on the `wanted` interfaces, or else in the subnets that all are in,
/// or else in those that lead to the launcher. Throws Failure, naming the host at fault.
StringList choose_network(const std::vector<HostNetwork>& hosts,
                          const std::vector<Interface>& launcher, const StringList& wanted);

/// That part of choose_network()'s `network` on which the hosts can reach the addresses that UCX
/// would use. Throws Failure if there is none.
StringList narrow_for_ucx(StringList network, const std::vector<HostNetwork>& hosts,
                          const std::vector<Interface>& launcher);

/// Tells NCCL, and Open MPI or else UCX, to use this host's interfaces that are `wanted`, by name
/// or by subnet, unless the user has told them otherwise. Throws Failure if there is none.
void use_network(const StringList& wanted, bool has_mpi);

}  // namespace halay::launcher
