#include "torch_ops/ops/memory/fresh_memory.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <string>

#include "torch_ops/ops/memory/block_cache.h"
#include "torch_ops/ops/memory/pin.h"

namespace halay::detail {
namespace {

// A smaller block may contain no huge page.
constexpr std::size_t kLargeBytes = std::size_t{4} << 20;

// MADV_POPULATE_WRITE, which Linux has had since 5.14. An older one refuses it, to no harm.
constexpr int kPopulate = 23;

bool has_huge_pages() {
  static const bool is_enabled = [] {
    std::string modes;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
    return !modes.empty() && modes.find("[never]") == std::string::npos;
  }();
  return is_enabled && prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) != 1;
}

void prepare_pages(std::byte* data, std::size_t size) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::byte* const begin = data + -reinterpret_cast<std::uintptr_t>(data) % page;
  const std::size_t bytes = (size - (begin - data)) / page * page;

  // A block that malloc has recycled has its pages already. Fresh ones come at its end.
  unsigned char residence = 0;
  if (mincore(begin + bytes - page, page, &residence) != 0 || (residence & 1) != 0) return;
  madvise(begin, bytes, has_huge_pages() ? MADV_HUGEPAGE : kPopulate);
}

// An allocator that the application has set keeps its own blocks.
bool is_large_and_ordinary(std::size_t bytes, at::DeviceType device) {
  return bytes >= kLargeBytes && device == at::kCPU &&
         c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator();
}

at::DataPtr large_block(std::size_t bytes) {
  BlockCache& cache = BlockCache::get();
  void* block = cache.take(bytes);
  if (block == nullptr) {
    block = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    cache.adopt(block, bytes);
    prepare_pages(static_cast<std::byte*>(block), bytes);
  }
  return {block, block, Pin::free_unless_pinned, at::kCPU};
}

}  // namespace

c10::Storage fresh_storage(std::size_t bytes, at::DeviceType device) {
  c10::Allocator* const allocator = c10::GetAllocator(device);
  return {c10::Storage::use_byte_size_t(), bytes,
          is_large_and_ordinary(bytes, device) ? large_block(bytes) : allocator->allocate(bytes),
          allocator, /*resizable=*/true};
}

at::Tensor tensor_on(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef sizes) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

at::Tensor fresh_tensor(at::IntArrayRef sizes, const at::TensorOptions& options) {
  const std::size_t bytes = c10::multiply_integers(sizes) * options.dtype().itemsize();
  if (!is_large_and_ordinary(bytes, options.device().type())) return at::empty(sizes, options);
  return tensor_on(fresh_storage(bytes, at::kCPU), options.dtype(), sizes);
}

}  // namespace halay::detail
