#pragma once

// UCX does not make its descriptors close-on-exec, and does not tell which they are. A child that
// kept its sockets would hide this process's death from the peers.

#include <map>
#include <string>
#include <vector>

namespace halay::ucx {

/// The descriptors that the process has at one moment.
class FileSnapshot {
 public:
  FileSnapshot();

  /// Makes the sockets, pipes and event descriptors close-on-exec that have been opened since, and
  /// keeps the listening sockets from forks. Returns their ports.
  std::vector<int> seal_new_files() const;

  /// For later. Makes new timers close-on-exec. Keeps the new connections from programs and forks
  /// that have one of `own_ports` at this end, or one of `peer_ports` at the other.
  void seal_new_connections(const std::vector<int>& own_ports,
                            const std::vector<int>& peer_ports) const;

 private:
  std::map<int, std::string> new_files() const;

  std::map<int, std::string> targets_;  // As /proc names them.
};

}  // namespace halay::ucx
