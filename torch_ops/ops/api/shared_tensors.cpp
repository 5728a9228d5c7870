#include <ATen/EmptyTensor.h>
#include <halay/shared_memory.h>
#include <halay/torch/shared_memory.h>

#include <cstring>

#include "support/text.h"
#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/memory/pin.h"

namespace halay {
namespace {

// A storage keeps its allocator, so it stays in shared memory through resize_().
class SharedAllocator final : public c10::Allocator {
 public:
  static SharedAllocator* get() {
    static auto* const instance = new SharedAllocator;  // Never destroyed: tensors may be static.
    return instance;
  }

  at::DataPtr allocate(std::size_t bytes) override {
    void* data = allocate_shared_memory(bytes);
    return {data, data, detail::Pin::free_shared_unless_pinned, at::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

[[noreturn]] void refuse_sharing(std::string_view function, const std::string& reason) {
  throw Error(ErrorCode::InvalidArgument, concat(function, ": ", reason));
}

}  // namespace

at::Tensor empty_shared(at::IntArrayRef sizes, const at::TensorOptions& options) {
  const at::ScalarType type = options.dtype().toScalarType();
  if (!options.device().is_cpu() || options.layout() != at::kStrided || options.pinned_memory() ||
      at::isQIntType(type)) {
    refuse_sharing("empty_shared",
                   "the tensor must be dense, on the CPU, and neither pinned nor quantized");
  }
  for (const std::int64_t extent : sizes) {
    if (extent < 0) refuse_sharing("empty_shared", concat("the shape ", sizes, " is negative"));
  }
  at::Tensor tensor = at::detail::empty_generic(sizes, SharedAllocator::get(),
                                                c10::DispatchKeySet(c10::DispatchKey::CPU), type,
                                                options.memory_format_opt());
  if (options.requires_grad()) tensor.set_requires_grad(true);
  return tensor;
}

at::Tensor move_to_shared_(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !detail::has_memory(tensor))
    refuse_sharing("move_to_shared_", "the tensor must be dense, on the CPU, and have its memory");
  if (in_shared_memory(tensor)) return tensor;
  const c10::Storage& storage = tensor.storage();
  const void* values = storage.mutable_data();  // Ends a lazy clone.
  // The memory of share_memory_() can be resized, but has a mapping for its context.
  if (!storage.resizable() || storage.data_ptr().get_context() != values) {
    refuse_sharing("move_to_shared_",
                   "the tensor's memory cannot move, as after numpy(), share_memory_() or "
                   "torch.load(); clone() it first");
  }
  at::DataPtr shared = SharedAllocator::get()->allocate(storage.nbytes());
  if (storage.nbytes() > 0) std::memcpy(shared.get(), values, storage.nbytes());
  storage.set_data_ptr_noswap(std::move(shared));
  storage.unsafeGetStorageImpl()->set_allocator(SharedAllocator::get());
  return tensor;
}

bool in_shared_memory(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu() || !detail::has_memory(tensor)) return false;
  const c10::Storage& storage = tensor.storage();
  if (storage.nbytes() == 0) return storage.allocator() == SharedAllocator::get();
  return in_shared_memory(storage.data(), storage.nbytes());
}

}  // namespace halay
