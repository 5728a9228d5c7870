// The public collectives on tensors, which run on the process-wide runtime.

#include "support/attributes.h"
#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/core/sparse.h"
#include "torch_ops/ops/custom/dispatch.h"

namespace halay {
namespace {

using detail::Call;
using detail::launch_async;
using detail::run_blocking;

// For any other tensors the dispatcher would only call the same code, at a cost.
bool needs_dispatcher(at::TensorList tensors) {
  return std::ranges::any_of(tensors, [](const at::Tensor& tensor) {
    return tensor.defined() && (detail::needs_gradient(tensor) || tensor.is_meta());
  });
}

at::Tensor run_one(Call&& call, const at::Tensor& tensor, bool in_place) {
  if (!needs_dispatcher(tensor)) {
    return detail::run_op(runtime(), std::move(call), tensor, in_place);
  }
  const auto outputs = dispatch::Op{call.signature.collective, false, in_place}(call, tensor);
  return in_place ? tensor : outputs.front();
}

dispatch::Tensors run_group(Call call, at::TensorList tensors, bool in_place) {
  if (!needs_dispatcher(tensors)) {
    return detail::results_of(run_blocking(runtime(), std::move(call), tensors, in_place));
  }
  const auto outputs = dispatch::Op{call.signature.collective, true, in_place}(call, tensors);
  return in_place ? tensors.vec() : outputs;
}

AlltoallResult collect_alltoall(const Handle& handle) {
  const std::span<const std::uint64_t> rows = detail::work_of(handle).tally();
  return {synchronize(handle), {rows.begin(), rows.end()}};
}

}  // namespace

at::Tensor allreduce(const at::Tensor& tensor, const AllreduceOptions& options) {
  return run_one(Call(Collective::Allreduce, options), tensor, false);
}

at::Tensor allreduce_(const at::Tensor& tensor, const AllreduceOptions& options) {
  return run_one(Call(Collective::Allreduce, options), tensor, true);
}

Handle allreduce_async(const at::Tensor& tensor, const AllreduceOptions& options) {
  return launch_async(runtime(), Call(Collective::Allreduce, options), tensor, false);
}

HALAY_FLATTEN Handle allreduce_async_(const at::Tensor& tensor, const AllreduceOptions& options) {
  return launch_async(runtime(), Call(Collective::Allreduce, options), tensor, true);
}

at::Tensor broadcast(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return run_one(Call(Collective::Broadcast, root, options), tensor, false);
}

at::Tensor broadcast_(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return run_one(Call(Collective::Broadcast, root, options), tensor, true);
}

Handle broadcast_async(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return launch_async(runtime(), Call(Collective::Broadcast, root, options), tensor, false);
}

Handle broadcast_async_(const at::Tensor& tensor, int root, const BroadcastOptions& options) {
  return launch_async(runtime(), Call(Collective::Broadcast, root, options), tensor, true);
}

at::Tensor allgather(const at::Tensor& tensor, const AllgatherOptions& options) {
  return run_one(Call(options), tensor, false);
}

Handle allgather_async(const at::Tensor& tensor, const AllgatherOptions& options) {
  return launch_async(runtime(), Call(options), tensor, false);
}

at::Tensor reducescatter(const at::Tensor& tensor, const ReducescatterOptions& options) {
  return run_one(Call(Collective::Reducescatter, options), tensor, false);
}

Handle reducescatter_async(const at::Tensor& tensor, const ReducescatterOptions& options) {
  return launch_async(runtime(), Call(Collective::Reducescatter, options), tensor, false);
}

AlltoallResult alltoall(const at::Tensor& tensor, const AlltoallOptions& options) {
  if (!needs_dispatcher(tensor))
    return collect_alltoall(run_blocking(runtime(), Call(options), tensor, false));
  const dispatch::Tensors outputs = dispatch::Op{Collective::Alltoall}(Call(options), tensor);
  const auto* splits = outputs[1].const_data_ptr<std::int64_t>();
  return {outputs[0], {splits, splits + outputs[1].numel()}};
}

HandleOf<AlltoallResult> alltoall_async(const at::Tensor& tensor, const AlltoallOptions& options) {
  return {launch_async(runtime(), Call(options), tensor, false), collect_alltoall};
}

std::vector<at::Tensor> grouped_allreduce(at::TensorList tensors, const AllreduceOptions& options) {
  return run_group(Call(Collective::Allreduce, options), tensors, false);
}

std::vector<at::Tensor> grouped_allreduce_(at::TensorList tensors,
                                           const AllreduceOptions& options) {
  return run_group(Call(Collective::Allreduce, options), tensors, true);
}

GroupHandle grouped_allreduce_async(at::TensorList tensors, const AllreduceOptions& options) {
  return {launch_async(runtime(), Call(Collective::Allreduce, options), tensors, false),
          detail::results_of};
}

GroupHandle grouped_allreduce_async_(at::TensorList tensors, const AllreduceOptions& options) {
  return {launch_async(runtime(), Call(Collective::Allreduce, options), tensors, true),
          detail::results_of};
}

std::vector<at::Tensor> grouped_allgather(at::TensorList tensors, const AllgatherOptions& options) {
  return run_group(Call(options), tensors, false);
}

GroupHandle grouped_allgather_async(at::TensorList tensors, const AllgatherOptions& options) {
  return {launch_async(runtime(), Call(options), tensors, false), detail::results_of};
}

std::vector<at::Tensor> grouped_reducescatter(at::TensorList tensors,
                                              const ReducescatterOptions& options) {
  return run_group(Call(Collective::Reducescatter, options), tensors, false);
}

GroupHandle grouped_reducescatter_async(at::TensorList tensors,
                                        const ReducescatterOptions& options) {
  return {launch_async(runtime(), Call(Collective::Reducescatter, options), tensors, false),
          detail::results_of};
}

HandleOf<at::Tensor> sparse_allreduce_async(const at::Tensor& tensor,
                                            const SparseAllreduceOptions& options) {
  return detail::launch_sparse_allreduce(runtime(), tensor, options);
}

at::Tensor sparse_allreduce(const at::Tensor& tensor, const SparseAllreduceOptions& options) {
  return synchronize(sparse_allreduce_async(tensor, options));
}

void send(const at::Tensor& tensor, int to, const MessageOptions& options) {
  synchronize(send_async(tensor, to, options));
}

Handle send_async(const at::Tensor& tensor, int to, const MessageOptions& options) {
  return detail::launch_paired(runtime(), Call(Collective::Send, to, options), tensor);
}

int receive(const at::Tensor& tensor, int from, const MessageOptions& options) {
  return synchronize(receive_async(tensor, from, options));
}

HandleOf<int> receive_async(const at::Tensor& tensor, int from, const MessageOptions& options) {
  return {detail::launch_paired(runtime(), Call(Collective::Receive, from, options), tensor),
          [](const Handle& handle) {
            return static_cast<int>(detail::work_of(handle).tally().front());
          }};
}

}  // namespace halay
