#pragma once

#include "runtime/backends/gpu/gpu.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/ipc/host_links.h"

namespace halay {

/// The back ends of one rank for one process set, and the choice among them, which is the same on
/// every member.
class BackendSet {
 public:
  /// What the sets of a rank share. All of it must outlive them.
  struct Surroundings {
    const Membership& membership;
    const HostLinks& post;
    Gpu* gpu;  ///< Null in a build without CUDA.
  };

  /// Every member must construct it. If any lacks shared memory, all use MPI, and the first warns.
  BackendSet(std::shared_ptr<const Group> team, const mpi::Communicator& members,
             const Surroundings& around);

  const Group& team() const { return *team_; }

  Backend& route(const Batch& batch, DeviceKind device) const;

  /// Whether the back end waits only for other cores, and not for a network or a device.
  bool is_lockstep(const Backend& backend) const { return is_one_host() && &backend == shm_.get(); }

  std::string_view cpu_backend() const;

 private:
  bool is_one_host() const { return tree_.host_count() == 1; }
  std::unique_ptr<Backend> with_adasum(std::unique_ptr<Backend> backend) const;
  void share_memory(const mpi::Communicator& members, const Surroundings& around, Reducer reducer);

  std::shared_ptr<const Group> team_;
  Tree tree_;  // Of the members, by their positions.
  std::unique_ptr<Backend> shm_;
  std::unique_ptr<Backend> flat_;  // Among all members, for whatever shm_ does not take.
  std::unique_ptr<Backend> device_;
};

}  // namespace halay
