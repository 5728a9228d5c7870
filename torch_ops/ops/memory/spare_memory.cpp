#include "torch_ops/ops/memory/spare_memory.h"

#include <c10/util/accumulate.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "torch_ops/ops/memory/fresh_memory.h"

namespace halay::detail {
namespace {

struct SpareBlocks {
  static SpareBlocks& get() {
    static auto* const instance = new SpareBlocks;  // Never destroyed, as the allocator may be.
    return *instance;
  }

  // Null if there is none.
  c10::Storage take(std::size_t bytes) {
    const std::scoped_lock lock(mutex);
    const auto found = by_size.find(bytes);
    if (found == by_size.end()) return {};
    return std::move(by_size.extract(found).mapped());
  }

  std::mutex mutex;
  std::multimap<std::size_t, c10::Storage> by_size;
};

}  // namespace

void keep_spare_memory(const std::vector<std::size_t>& sizes) {
  SpareBlocks& spare = SpareBlocks::get();
  std::multimap<std::size_t, c10::Storage> kept;
  for (const std::size_t bytes : sizes) {
    if (bytes == 0) continue;
    c10::Storage block = spare.take(bytes);
    if (!block) {
      block = fresh_storage(bytes, at::kCPU);
      std::memset(block.mutable_data(), 0, bytes);
    }
    kept.emplace(bytes, std::move(block));
  }
  const std::scoped_lock lock(spare.mutex);
  spare.by_size.swap(kept);
}

at::Tensor empty_for_state(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  c10::Storage block =
      SpareBlocks::get().take(c10::multiply_integers(sizes) * c10::elementSize(dtype));
  at::Tensor tensor = block ? tensor_on(std::move(block), c10::scalarTypeToTypeMeta(dtype), sizes)
                            : fresh_tensor(sizes, at::dtype(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

}  // namespace halay::detail
