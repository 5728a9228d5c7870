#pragma once

#include <atomic>
#include <cstddef>
#include <new>
#include <utility>

namespace halay::detail {

/// An allocator of single objects that keeps freed ones for the next. A list of tensors makes its
/// handles by the thousand and frees them together, which is malloc's slowest pattern.
///
/// A thread that finds the free list in use goes to malloc, so nobody waits, not even a fork's
/// child.
template <typename T>
class PoolAllocator {
 public:
  using value_type = T;

  PoolAllocator() = default;
  template <typename Other>
  explicit PoolAllocator(const PoolAllocator<Other>& /*other*/) {}
  bool operator==(const PoolAllocator&) const = default;

  T* allocate(std::size_t count) {
    Block* block = nullptr;
    if (count == 1 && !free_list_.in_use.exchange(true, std::memory_order_acquire)) {
      block = free_list_.first;
      if (block != nullptr) {
        free_list_.first = block->next;
        --free_list_.count;
      }
      free_list_.in_use.store(false, std::memory_order_release);
    }
    return static_cast<T*>(block != nullptr ? block : ::operator new(count * sizeof(T)));
  }

  void deallocate(T* memory, std::size_t count) {
    static_assert(sizeof(T) >= sizeof(Block) && alignof(T) <= alignof(std::max_align_t));
    if (count == 1 && !free_list_.in_use.exchange(true, std::memory_order_acquire)) {
      if (free_list_.count < kMaxBlocks) {
        free_list_.first =
            new (static_cast<void*>(std::exchange(memory, nullptr))) Block{free_list_.first};
        ++free_list_.count;
      }
      free_list_.in_use.store(false, std::memory_order_release);
    }
    if (memory != nullptr) ::operator delete(static_cast<void*>(memory));
  }

 private:
  static constexpr std::size_t kMaxBlocks = 16384;

  struct Block {
    Block* next;
  };

  // Never destroyed, since a handle may be static.
  struct FreeList {
    std::atomic<bool> in_use;
    Block* first;
    std::size_t count;
  };
  static inline FreeList free_list_{};
};

}  // namespace halay::detail
