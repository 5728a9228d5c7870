#include "torch_ops/ops/core/fresh_memory.h"

#include <ATen/ops/empty.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>
#include <string>

namespace halay::detail {
namespace {

// A smaller block may contain no huge page.
constexpr std::size_t kLeastBytesToAdvise = std::size_t{4} << 20;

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

void prepare_pages(const c10::Storage& storage) {
  if (storage.nbytes() < kLeastBytesToAdvise || storage.device_type() != at::kCPU) return;
  auto* const data = static_cast<std::byte*>(storage.mutable_data());
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::byte* const begin = data + -reinterpret_cast<std::uintptr_t>(data) % page;
  const std::size_t bytes = (storage.nbytes() - (begin - data)) / page * page;

  // A block that malloc has recycled has its pages already. Fresh ones come at its end.
  unsigned char residence = 0;
  if (mincore(begin + bytes - page, page, &residence) != 0 || (residence & 1) != 0) return;
  madvise(begin, bytes, has_huge_pages() ? MADV_HUGEPAGE : kPopulate);
}

}  // namespace

c10::Storage fresh_storage(std::size_t bytes, at::DeviceType device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                       c10::GetAllocator(device), /*resizable=*/true);
  prepare_pages(storage);
  return storage;
}

at::Tensor fresh_tensor(at::IntArrayRef sizes, const at::TensorOptions& options) {
  at::Tensor tensor = at::empty(sizes, options);
  prepare_pages(tensor.storage());
  return tensor;
}

}  // namespace halay::detail
