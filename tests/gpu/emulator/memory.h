#pragma once

// Device memory. Its addresses are mapped without any access, so the host faults on them, and none
// is given out twice, so a late use of freed memory is always seen. The bytes lie elsewhere.

#include <cstddef>
#include <memory>

namespace halay::emulator {

/// Full of garbage.
void* allocate_on_device(std::size_t bytes);
void free_on_device(void* address);
bool is_on_device(const void* address);

/// Where the bytes of a range lie, with the same alignment. A violation that names `user` unless
/// the range is inside one allocation that has not been freed.
std::shared_ptr<std::byte> reach(const void* address, std::size_t bytes, const char* user);

void* allocate_pinned(std::size_t bytes);
void free_pinned(void* address);
bool is_pinned(const void* address, std::size_t bytes);

}  // namespace halay::emulator
