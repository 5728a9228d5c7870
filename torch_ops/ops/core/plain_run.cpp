#include "torch_ops/ops/core/plain_run.h"

#include <halay/traits.h>

#include <numeric>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/memory/fresh_memory.h"
#include "torch_ops/ops/memory/pool_allocator.h"

namespace halay::detail {

bool suits_plain_run(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kOrdinary({CPU, ADInplaceOrView, AutogradCPU, AutocastCPU});
  return tensor.defined() && kOrdinary.isSupersetOf(tensor.key_set()) && tensor.is_cpu() &&
         tensor.is_contiguous();
}

PlainResult run_plain(Runtime& runtime, Call& call, const at::Tensor& input, Target target) {
  describe(input, call);
  auto owner = std::allocate_shared<Buffers>(PoolAllocator<Buffers>());
  Buffers& held = *owner;
  call.owner = std::move(owner);
  held.input.hold(input.storage());

  const bool in_place = target != Target::NewTensor;
  const bool uneven = traits_of(call.signature.collective).uneven;
  at::DimVector sizes;
  if (in_place) {
    call.output = input.mutable_data_ptr();
  } else if (uneven) {
    sizes = input.sizes();
    call.allocate = [&held](std::size_t bytes) {
      held.output = fresh_storage(bytes, at::kCPU);
      return held.output.mutable_data();
    };
  } else {
    sizes = result_sizes(runtime, input, call);
    held.output = fresh_storage(c10::multiply_integers(sizes) * input.itemsize(), at::kCPU);
    call.output = held.output.mutable_data();
  }
  call.input = input.const_data_ptr();
  if (target == Target::InPlace && !input.is_inference())
    input.unsafeGetTensorImpl()->bump_version();
  const caffe2::TypeMeta dtype = input.dtype();

  PlainResult result{runtime.run(call)};
  if (!held.input.end() && (in_place || !held.input.keeps_memory())) refuse_moved(result.work);
  if (uneven) {
    const std::span<const std::uint64_t> rows = result.work.tally();
    sizes.front() = static_cast<std::int64_t>(std::reduce(rows.begin(), rows.end()));
  }
  if (!in_place) result.output = tensor_on(std::move(held.output), dtype, sizes);
  call.owner.reset();
  return result;
}

}  // namespace halay::detail
