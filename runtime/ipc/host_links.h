#pragma once

#include "runtime/engine/membership.h"
#include "runtime/ipc/ring_connection.h"

namespace halay {

/// The doorbells that this rank can reach.
struct Doorbells {
  std::shared_ptr<void> memory;
  std::vector<Doorbell*> by_rank;  ///< Null for ranks that share no memory with this one.
};

/// How the ranks of a host wake each other and pass messages, if they share memory.
struct HostLinks {
  /// Every rank must construct it. If any lacks shared memory, none uses it, and rank 0 warns.
  HostLinks(const mpi::Communicator& world, const Membership& membership);

  bool shares_memory = false;
  Doorbells doorbells;
  std::vector<RingConnection>
      tubes;  ///< To this rank's neighbours in the tree that share its memory.
};

/// Every member must call it, with its Segment's problem. True if none has one; else the first
/// warns.
bool all_have_shared_memory(const mpi::Communicator& members, const std::string& problem,
                            LogLevel log_level);

}  // namespace halay
