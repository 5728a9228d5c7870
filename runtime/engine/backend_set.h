#pragma once

#include "runtime/backends/eager/eager.h"
#include "runtime/backends/gpu/gpu.h"
#include "runtime/backends/hierarchical/hierarchical_backend.h"
#include "runtime/backends/reduce/reducer.h"
#include "runtime/ipc/host_links.h"

namespace halay {

/// The back ends of one rank for one process set, and the choice among them, which is the same on
/// every member.
class BackendSet {
 public:
  /// What the sets of a rank share. All of it must outlive them.
  struct Context {
    const Membership& membership;
    std::shared_ptr<Transport> transport;
    const HostLinks& links;
    Gpu* gpu;  ///< Null in a build without CUDA.
  };

  /// Every member must construct it, and may wait for the others, which `while_waiting` can end by
  /// throwing. If any lacks shared memory, all use the transport, and the first warns.
  BackendSet(std::shared_ptr<const Group> members, const Context& context,
             const std::function<void()>& while_waiting);

  const Group& members() const { return *members_; }

  Backend& choose(const Batch& batch, DeviceKind device) const;

  /// Gives the batch of one eager op the bits that the chosen back end would.
  void finish_eagerly(const Batch& batch, const Cargo& cargo);

  /// Whether the back end waits only for other cores, and not for a network or a device.
  bool is_lockstep(const Backend& backend) const { return &backend == shm_.get(); }

  std::string_view cpu_backend() const;

  /// After a failure. No batch may be started afterwards.
  void free_cpu_backends();

 private:
  std::unique_ptr<Backend> with_adasum(std::unique_ptr<Backend> backend) const;
  std::unique_ptr<Backend> make_flat(const Context& context, Traffic traffic) const;
  void make_hierarchical(const Context& context, HierarchicalBackend::WithinHost within_host);
  void share_memory(const Context& context, const std::function<void()>& while_waiting);

  std::shared_ptr<const Group> members_;
  Tree tree_;  // Of the members, by their positions.
  TransportKind transport_kind_;
  Reducer reducer_;
  EagerFinisher eager_;
  std::unique_ptr<Backend> shm_;                       // Only on one host.
  std::unique_ptr<HierarchicalBackend> hierarchical_;  // Only on several.
  std::unique_ptr<Backend> flat_;                      // For whatever those two do not take.
  std::unique_ptr<Backend> device_;
};

}  // namespace halay
