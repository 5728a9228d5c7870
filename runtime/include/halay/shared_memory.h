#pragma once

// Buffers that the other ranks of a host can reach, so that collectives need not copy them.
// None of these calls involves another rank or needs a runtime, and all are thread-safe.

#include <cstddef>

namespace halay {

/// Whole pages of /dev/shm, or null for 0 bytes. Throws InvalidArgument if there is no room.
void* allocate_shared_memory(std::size_t bytes);

/// Gives back what allocate_shared_memory() returned. Any other pointer is ignored.
void free_shared_memory(void* data) noexcept;

/// Whether these bytes lie in one such buffer. False in the child of a fork for its parent's.
bool in_shared_memory(const void* data, std::size_t bytes);

}  // namespace halay
