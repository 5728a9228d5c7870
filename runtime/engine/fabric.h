#pragma once

#include "runtime/backend.h"
#include "runtime/engine/membership.h"
#include "runtime/reduce/reducer.h"
#include "runtime/shm/segment.h"
#include "runtime/shm/tube.h"

namespace halay {

/// The doorbells that this rank can reach.
struct Doorbells {
  std::shared_ptr<void> memory;
  std::vector<Doorbell*> by_rank;  ///< Null for ranks that share no memory with this one.
};

/// The back ends of one rank, and the choice among them, which is the same on every rank.
class Fabric {
 public:
  /// Every rank must construct it. If any lacks shared memory, all use MPI, and rank 0 warns.
  Fabric(const mpi::Communicator& world, const Membership& membership,
         timeline::Recorder* recorder);

  Backend& route(const Batch& batch, DeviceKind device) const;

  /// Whether the back end waits only for other cores, and not for a network or a device.
  bool is_lockstep(const Backend& backend) const { return one_host_ && &backend == shm_.get(); }

  /// Null in a build without CUDA.
  DeviceBackend* device_backend() const { return device_.get(); }

  const Doorbells& doorbells() const { return doorbells_; }

  /// To this rank's neighbours in the tree that share its memory. Only the first call gets them.
  std::vector<Tube> take_tubes() { return std::move(tubes_); }

  std::string_view cpu_backend() const { return cpu_backend_; }

 private:
  void share_memory(const mpi::Communicator& world, const Membership& membership, Reducer reducer,
                    timeline::Recorder* recorder);

  Doorbells doorbells_;
  std::vector<Tube> tubes_;
  bool one_host_;
  std::string_view cpu_backend_;
  std::unique_ptr<Backend> shm_;
  std::unique_ptr<Backend> flat_;  // Among all ranks, for whatever shm_ does not take.
  std::unique_ptr<DeviceBackend> device_;
};

}  // namespace halay
