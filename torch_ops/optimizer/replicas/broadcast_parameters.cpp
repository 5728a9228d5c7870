#include <ATen/core/grad_mode.h>
#include <torch/ordered_dict.h>

#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/replicas/broadcast.h"

namespace halay::detail {

void broadcast_parameters(Runtime& runtime, const NamedTensors& tensors, int root,
                          const BroadcastOptions& options) {
  const std::string prefix = (options.name.empty() ? "parameter" : options.name) + '.';
  const at::NoGradGuard no_grad;
  // A refusal comes before anything is sent, so the call can be repeated.
  for (const auto& item : tensors) {
    if (!item.value().defined()) continue;
    Call call(Collective::Broadcast, prefix + item.key());
    describe(item.value(), call);
    check_writable(item.value(), call);
  }
  FirstError error;
  std::vector<Handle> handles;
  for (const auto& item : tensors) {
    if (!item.value().defined()) continue;
    error.attempt([&] {
      Call call(Collective::Broadcast, root, {prefix + item.key(), options.process_set});
      handles.push_back(launch_async(runtime, std::move(call), item.value(), /*in_place=*/true));
    });
  }
  for (const Handle& handle : handles) error.attempt([&] { synchronize(handle); });
  error.rethrow();
}

}  // namespace halay::detail
