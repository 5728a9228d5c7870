#pragma once

#include <atomic>
#include <cstddef>
#include <list>
#include <mutex>
#include <unordered_map>

#include "support/clock.h"

namespace halay::detail {

/// Keeps the memory of large results for a moment after they are freed, since a loop will want as
/// much again, and malloc would give it back to the system. Thread-safe.
class BlockCache {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{256} << 20;
  static constexpr Duration kLongestIdle = std::chrono::seconds(2);

  static BlockCache& get();

  /// A kept block of about that size, which is in use from now on. Null if there is none.
  void* take(std::size_t bytes);

  /// A new block of the default CPU allocator is in use, and will come to release().
  void adopt(void* block, std::size_t bytes);

  /// Frees any block of the default CPU allocator, or keeps it if it is one of these.
  void release(void* block);

 private:
  struct Kept {
    void* block;
    std::size_t bytes;
    Clock::time_point since;
  };

  BlockCache();
  void keep(void* block, std::size_t bytes);
  void free_oldest();
  void free_when_idle();

  void (*const free_)(void*);
  std::atomic<bool> has_adopted_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::unordered_map<void*, std::size_t> in_use_;
  std::list<Kept> kept_;  // Oldest first.
  std::size_t kept_bytes_ = 0;
  bool has_thread_ = false;
};

}  // namespace halay::detail
