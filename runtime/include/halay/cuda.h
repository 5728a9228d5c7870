#pragma once

// What a tensor library needs of CUDA, and offers to the runtime. It includes no header of CUDA's.

#include <cstddef>
#include <memory>

namespace halay::cuda {

/// Whether that cudaStream_t is being captured into a CUDA graph. Its GPU must be the current one.
bool is_capturing(void* stream);

struct LentMemory {
  std::shared_ptr<std::byte> memory;  ///< Any thread may drop it, once no stream uses it.
  void* stream;                       ///< Work that is queued there may still use the memory.
};

/// From now on, the runtime's scratch memory comes from `allocate`, which runs on any thread.
/// CUDA's own pool could not take the blocks that the library has cached.
using Lender = LentMemory (*)(int device_index, std::size_t bytes);
void set_lender(Lender allocate) noexcept;

}  // namespace halay::cuda
