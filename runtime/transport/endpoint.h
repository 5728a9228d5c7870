#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/transport/start_wait.h"
#include "runtime/transport/transport.h"

namespace halay {

/// What a rank knows of another before it connects.
struct Peer {
  std::string host;      ///< Its name, for errors.
  bool is_near = false;  ///< It is on this rank's host.
  std::string address;   ///< From its Endpoint.
};

/// A transport that has an address, but is not connected yet.
class Endpoint {
 public:
  virtual ~Endpoint() = default;

  /// Bytes that the other ranks need, and that nobody outside the job should see.
  virtual std::string address() const = 0;

  /// Every rank must call it, once. `peers` has all ranks. Throws Aborted if one cannot be reached.
  virtual std::shared_ptr<Transport> connect(int rank, const std::vector<Peer>& peers,
                                             StartWait& wait) = 0;
};

/// The names of the peers' hosts, by rank.
inline std::vector<std::string> hosts_of(const std::vector<Peer>& peers) {
  std::vector<std::string> hosts;
  hosts.reserve(peers.size());
  for (const Peer& peer : peers) hosts.push_back(peer.host);
  return hosts;
}

/// 32 hexadecimal digits that nobody can guess.
std::string random_token();

}  // namespace halay
