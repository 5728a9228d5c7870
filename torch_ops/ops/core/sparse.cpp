// A sparse allreduce is one grouped allgather of the entries.

#include "torch_ops/ops/core/sparse.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>

#include "support/text.h"
#include "torch_ops/ops/core/autograd_node.h"
#include "torch_ops/ops/core/launch.h"

namespace halay::detail {

HandleOf<at::Tensor> launch_sparse_allreduce(Runtime& runtime, const at::Tensor& tensor,
                                             const SparseAllreduceOptions& options,
                                             const Request& like) {
  const Call call(Collective::Allreduce,
                  {.name = options.name, .process_set = options.process_set});
  if (!tensor.defined() || !tensor.is_sparse()) {
    refuse(call, "sparse_allreduce takes a sparse COO tensor; use to_sparse()");
  }
  if (options.op != Sum && options.op != Average)
    refuse(call, "a sparse tensor has only Sum and Average");
  if (options.op == Average && !tensor.is_floating_point() && !tensor.is_complex()) {
    refuse(call,
           concat("Average is not defined for sparse tensors of type ", tensor.scalar_type()));
  }
  refuse_forward_mode(tensor, call);
  const int divisor = options.op == Average ? resolve_set(runtime, options.process_set).size() : 1;
  const at::Tensor differentiated = needs_gradient(tensor) ? tensor : at::Tensor();

  const at::NoGradGuard no_grad;
  // Only their shapes travel, so that ranks which differ in the size or the op get a Mismatch.
  at::DimVector sizes{0};
  sizes.append(tensor.sizes().begin(), tensor.sizes().end());
  const at::Tensor values = tensor._values();
  const at::Tensor size = at::empty(sizes, values.options().dtype(at::kByte));
  const at::Tensor op = at::empty({0, static_cast<int>(options.op)}, size.options());
  Call gather(AllgatherOptions{options.name, options.process_set});
  gather.signature.origin = like.signature.origin;
  gather.timeout = like.timeout;
  gather.follows = like.follows;
  return {launch_async(runtime, std::move(gather), {size, values, tensor._indices().t(), op},
                       /*in_place=*/false),
          [=, label = call.label()](const Handle& handle) {
            const std::vector<at::Tensor> all = results_of(handle);
            for (const at::Tensor& part : all) use_on_current_stream(part.storage());
            at::Tensor sum = at::_sparse_coo_tensor_unsafe(
                all[2].t().contiguous(), divisor == 1 ? all[1] : all[1] / divisor,
                all[0].sizes().slice(1), all[1].options().layout(at::kSparse));
            if (!differentiated.defined()) return sum;
            const at::AutoGradMode as_at_launch(true);
            return forbid_backward(differentiated, sum, label);
          }};
}

}  // namespace halay::detail
