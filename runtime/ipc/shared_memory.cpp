#include <halay/shared_memory.h>

#include "runtime/ipc/arena.h"

namespace halay {

void* allocate_shared_memory(std::size_t bytes) {
  return bytes == 0 ? nullptr : Arena::get().allocate(bytes);
}

void free_shared_memory(void* data) noexcept {
  Arena::get().free(data);
}

bool in_shared_memory(const void* data, std::size_t bytes) {
  return Arena::get().locate(data, bytes).has_value();
}

}  // namespace halay
