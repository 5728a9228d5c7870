#pragma once

#include <c10/core/Storage.h>

#include <mutex>

namespace halay::detail {

/// Keeps the memory that a storage has now valid for an op. Holding the storage is not enough,
/// since resize_() and share_memory_() give it other memory and free the old.
///
/// Memory of the default CPU allocator and of empty_shared() is freed only after its last pin has
/// ended. Other allocators know their blocks by the deleter, which must therefore stay. Such a
/// storage cannot be resized while it is pinned. Thread-safe.
class Pin {
 public:
  Pin() = default;
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin();

  /// At most once. It may move a storage that is lazily cloned, so take pointers afterwards.
  void hold(const c10::Storage& storage);

  /// Whether the memory stays valid even if the storage moves.
  bool keeps_memory() const { return keeps_memory_; }

  /// Call it when the op is complete. The storage itself is still held. Returns false if it has
  /// moved meanwhile.
  bool end();

  /// Replaces the default CPU allocator's deleter of memory that has been pinned, for good.
  static void free_unless_pinned(void* data);

  /// The deleter for what allocate_shared_memory() returns.
  static void free_shared_unless_pinned(void* data);

 private:
  class Table;

  void leave(std::unique_lock<std::mutex>& lock);

  c10::Storage storage_;
  void* data_ = nullptr;
  bool keeps_memory_ = false;

  // Guarded by the table's mutex.
  Pin* next_ = nullptr;
  // Set while it is in the table: the memory's address if keeps_memory(), else the storage's.
  const void* key_ = nullptr;
  // The last pin of that key must free the memory, or else make the storage resizable again.
  bool must_release_ = false;
  bool is_shared_memory_ = false;
  std::optional<bool> stayed_;
};

}  // namespace halay::detail
