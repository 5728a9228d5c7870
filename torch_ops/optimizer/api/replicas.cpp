// The public functions on replicas, which run on the process-wide runtime.

#include <halay/torch/replicas.h>
#include <torch/nn/module.h>

#include "torch_ops/optimizer/replicas/broadcast.h"
#include "torch_ops/optimizer/replicas/check_replicas.h"

namespace halay {

void broadcast_parameters(const NamedTensors& tensors, int root, const BroadcastOptions& options) {
  if (tensors.is_empty()) return;
  detail::broadcast_parameters(runtime(), tensors, root, options);
}

void broadcast_parameters(const torch::nn::Module& module, int root,
                          const BroadcastOptions& options) {
  NamedTensors tensors = module.named_parameters();
  for (const auto& buffer : module.named_buffers()) {
    // A module may give a parameter and a buffer the same name.
    tensors.insert(tensors.contains(buffer.key()) ? buffer.key() + ".buffer" : buffer.key(),
                   buffer.value());
  }
  broadcast_parameters(tensors, root, options);
}

void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, int root,
                               const BroadcastOptions& options) {
  detail::broadcast_optimizer_state(runtime(), optimizer, root, options);
}

void check_replicas(const NamedTensors& tensors, const ReplicaOptions& options) {
  detail::check_replicas(runtime(), tensors, options);
}

void check_replicas(const torch::nn::Module& module, const ReplicaOptions& options) {
  check_replicas(module.named_parameters(), options);
}

}  // namespace halay
