#include "torch_ops/optimizer/core/agreement.h"

#include <ATen/ops/tensor.h>

#include "torch_ops/ops/core/launch.h"

namespace halay::detail {

std::uint64_t shape_hash(const at::Tensor& tensor) {
  std::uint64_t hash = mix(0, tensor.device().type());
  if (tensor.is_nested()) return hash;
  for (const std::int64_t size : tensor.sizes()) hash = mix(hash, size);
  return hash;
}

std::uint64_t strides_hash(const at::Tensor& tensor) {
  if (!has_memory(tensor) || !tensor.is_non_overlapping_and_dense()) return 0;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  std::uint64_t hash = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] > 1) hash = mix(hash, strides[i]);
  }
  return hash | 1;
}

void Vote::run(Runtime& runtime, std::string name, const ProcessSet& set) {
  request_.name = std::move(name);
  request_.signature = {.collective = Collective::Barrier, .process_set = set.id()};
  work_ = runtime.run(request_);
}

void MaxVote::run(Runtime& runtime, std::string name, const ProcessSet& set) {
  Call call(Collective::Allreduce, {.name = std::move(name), .op = Max, .process_set = set});
  const at::Tensor all =
      run_op(runtime, std::move(call), at::tensor(numbers_, at::kLong), /*in_place=*/true);
  std::copy_n(all.const_data_ptr<std::int64_t>(), numbers_.size(), numbers_.begin());
}

}  // namespace halay::detail
