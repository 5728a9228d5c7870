#include <halay/torch/replicas.h>
#include <torch/nn/module.h>

#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/core/first_error.h"

namespace halay {

void broadcast_parameters(const NamedTensors& tensors, int root, const BroadcastOptions& options) {
  const std::string prefix = (options.name.empty() ? "parameter" : options.name) + '.';
  const at::NoGradGuard no_grad;
  // A refusal comes before anything is sent, so the call can be repeated.
  for (const auto& item : tensors) {
    if (!item.value().defined()) continue;
    detail::Call call(Collective::Broadcast, prefix + item.key());
    describe(item.value(), call);
    check_writable(item.value(), call);
  }
  detail::FirstError error;
  std::vector<Handle> handles;
  for (const auto& item : tensors) {
    if (!item.value().defined()) continue;
    error.attempt([&] {
      handles.push_back(
          broadcast_async_(item.value(), root, {prefix + item.key(), options.process_set}));
    });
  }
  for (const Handle& handle : handles) error.attempt([&] { synchronize(handle); });
  error.rethrow();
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

}  // namespace halay
