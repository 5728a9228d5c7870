#pragma once

#include <c10/core/StorageImpl.h>

namespace halay::detail {

/// Calls a function just before the next writable access to a storage, which keeps its address.
/// Every write of LibTorch's is such an access, and so is a call of data_ptr() or numpy().
/// Not thread-safe.
class WriteTrap {
 public:
  /// Defined by the trap's one user. `data` has the storage's values. The trap is no longer set
  /// afterwards. The function must not call set() or clear().
  static void on_write(c10::StorageImpl& storage, const void* data);

  /// Keeps the storage's identity, but not its memory, from being reused.
  explicit WriteTrap(const c10::Storage& storage);
  WriteTrap(const WriteTrap&) = delete;
  WriteTrap& operator=(const WriteTrap&) = delete;
  ~WriteTrap();

  /// Ends any sharing with a lazy clone, which would move the storage at its next write.
  static void prepare(const c10::Storage& storage);

  /// Each does nothing if the trap is in that state already.
  void set();
  void clear();

 private:
  class CowAllocator;

  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  std::unique_ptr<CowAllocator> cow_allocator_;  // Only where LibTorch has no materializers.
};

}  // namespace halay::detail
