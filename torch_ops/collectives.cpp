#include "torch_ops/dispatch.h"

namespace halay {

using detail::Call;
using detail::launch_async;

at::Tensor allreduce(const at::Tensor& tensor, const AllreduceOptions& options) {
  return dispatch::allreduce(tensor, options.name, static_cast<std::int64_t>(options.op),
                             options.prescale, options.postscale);
}

at::Tensor allreduce_(const at::Tensor& tensor, const AllreduceOptions& options) {
  dispatch::allreduce_(tensor, options.name, static_cast<std::int64_t>(options.op),
                       options.prescale, options.postscale);
  return tensor;
}

Handle allreduce_async(const at::Tensor& tensor, const AllreduceOptions& options) {
  return launch_async(Call::allreduce(options), tensor, false);
}

Handle allreduce_async_(const at::Tensor& tensor, const AllreduceOptions& options) {
  return launch_async(Call::allreduce(options), tensor, true);
}

at::Tensor broadcast(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return dispatch::broadcast(tensor, root, options.name);
}

at::Tensor broadcast_(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  dispatch::broadcast_(tensor, root, options.name);
  return tensor;
}

Handle broadcast_async(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return launch_async(Call::broadcast(root, options.name), tensor, false);
}

Handle broadcast_async_(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return launch_async(Call::broadcast(root, options.name), tensor, true);
}

at::Tensor allgather(const at::Tensor& tensor, const AllgatherOptions& options) {
  return dispatch::allgather(tensor, options.name);
}

Handle allgather_async(const at::Tensor& tensor, const AllgatherOptions& options) {
  return launch_async(Call::allgather(options.name), tensor, false);
}

}  // namespace halay
