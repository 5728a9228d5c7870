#pragma once

// The broadcasts of halay/torch/replicas.h, on a given runtime.

#include <halay/torch/replicas.h>

namespace halay::detail {

void broadcast_parameters(Runtime& runtime, const NamedTensors& tensors, int root,
                          const BroadcastOptions& options);

void broadcast_optimizer_state(Runtime& runtime, torch::optim::Optimizer& optimizer, int root,
                               const BroadcastOptions& options);

}  // namespace halay::detail
