#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/transport/descriptors.h"

namespace halay {

/// The buffers of this process that other ranks may map. They are ranges of one sparse file in
/// /dev/shm that has no name. No offset is used twice, so a peer that comes late to a freed buffer
/// cannot reach another. Thread-safe.
///
/// The child of a fork gets private mappings of the buffers, and a file of its own for new ones.
/// It holds a lock on their ranges, which keeps the parent from freeing pages that it still reads.
class Arena {
 public:
  using File = std::shared_ptr<const OwnedDescriptor>;

  /// The one of this process, which is never destroyed.
  static Arena& get();

  /// It stays open while anybody holds it or a buffer lives. Null, with errno, if none can be made.
  File file();

  /// Reserves the pages, so that a full /dev/shm is no SIGBUS later. Throws InvalidArgument.
  void* allocate(std::size_t bytes);

  void free(void* data) noexcept;

  /// The offset in the file, if all these bytes lie in one buffer that is still shared.
  std::optional<std::uint64_t> locate(const void* data, std::size_t bytes) const;

  /// Gives the buffer around `data` private pages, with the same address and values. What a peer
  /// writes from then on no longer reaches it. False if that has failed.
  bool make_private(const void* data);

 private:
  struct Span {
    std::uint64_t offset;
    std::size_t bytes;
  };

  struct Buffer {
    File file;  // Null if it is inherited.
    Span span;
    bool is_shared = true;
    bool has_unknown_readers = false;  // A fork's child could not lock it.
  };

  using Buffers = std::map<std::byte*, Buffer, std::less<>>;

  Arena();

  Buffers::const_iterator buffer_around(const void* data) const;
  void retry_held_spans();
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  mutable std::mutex mutex_;  // Also held through a fork.
  std::weak_ptr<const OwnedDescriptor> file_;
  std::uint64_t end_ = 0;
  Buffers buffers_;
  std::atomic<bool> has_buffers_ = false;  // Spares most programs the lock.
  std::vector<Span> held_by_forks_;        // Freed here, and still to be given back.
  OwnedDescriptor childs_file_;            // Only during a fork.
};

}  // namespace halay
