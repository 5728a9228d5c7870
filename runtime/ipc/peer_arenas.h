#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/ipc/arena.h"
#include "runtime/transport/bootstrap.h"

namespace halay {

/// The arenas of a host's other ranks. It maps windows of them on demand, and keeps a bounded
/// number, so it needs neither a descriptor for each rank nor room for all their buffers.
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

 private:
  struct Peer {
    std::string path;  // In /proc.
    std::string identity;
  };

  struct Unmap {
    void operator()(std::byte* window) const;
  };

  struct Window {
    std::unique_ptr<std::byte, Unmap> memory;
    std::uint64_t last_use;
  };

  PeerArenas() = default;

  static OwnedDescriptor open_file(const Peer& peer);
  std::byte* map(const Peer& peer, std::uint64_t offset);
  bool drop_oldest();

  Arena::File own_;  // Keeps the file that the others know.
  std::vector<Peer> peers_;
  std::map<std::pair<int, std::uint64_t>, Window> windows_;  // By rank and offset.
  std::uint64_t generation_ = 0;
};

}  // namespace halay
