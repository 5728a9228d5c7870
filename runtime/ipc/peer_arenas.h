#pragma once

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/ipc/arena.h"
#include "runtime/transport/bootstrap.h"

namespace halay {

/// The arenas of a host's other ranks. It maps windows of them on demand, and keeps a bounded
/// number, so it needs no room for all their buffers. All groups of a process share one descriptor
/// for each file.
class PeerArenas {
 public:
  /// How far a pointer from at() is valid.
  static constexpr std::size_t kReach = std::size_t{128} << 10;

  /// Every rank of `host` must call it. If any cannot open all the others' files, as from another
  /// container, all get nothing.
  static std::optional<PeerArenas> connect(Bootstrap& host);

  /// The pointers that at() has given are no longer in use.
  void forget_pointers() { ++generation_; }

  /// Throws Aborted if it cannot be mapped.
  std::byte* at(int rank, std::uint64_t offset);

  /// Whether that rank's process is known to be gone, with all of its threads.
  bool has_ended(int rank) const;

 private:
  using File = std::shared_ptr<const OwnedDescriptor>;

  struct Unmap {
    void operator()(std::byte* window) const;
  };

  struct Window {
    std::unique_ptr<std::byte, Unmap> memory;
    std::uint64_t last_use;
  };

  PeerArenas() = default;

  static File open_file(const std::string& path, const std::string& identity);
  std::byte* map(const OwnedDescriptor& file, std::uint64_t offset);
  bool drop_oldest();

  Arena::File own_;                                          // Keeps the file that the others know.
  std::vector<File> files_;                                  // By rank.
  std::vector<pid_t> processes_;                             // By rank.
  std::map<std::pair<int, std::uint64_t>, Window> windows_;  // By rank and offset.
  std::uint64_t generation_ = 0;
};

}  // namespace halay
