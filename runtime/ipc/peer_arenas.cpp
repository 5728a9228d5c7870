#include "runtime/ipc/peer_arenas.h"

#include <fcntl.h>
#include <halay/error.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/ipc/segment.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr std::size_t kWindowStride = std::size_t{16} << 20;
constexpr std::size_t kWindowBytes = kWindowStride + PeerArenas::kReach;

// Under ulimit -v, most of the address space is left to the program.
std::size_t most_windows() {
  constexpr std::size_t kWithoutLimit = 1024;
  rlimit space{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &space);
  return std::min<std::size_t>(kWithoutLimit, space.rlim_cur / 16 / kWindowBytes);
}

}  // namespace

std::optional<PeerArenas> PeerArenas::connect(Bootstrap& host) {
  PeerArenas arenas;
  arenas.own_ = Arena::get().file();
  const std::string path =
      concat("/proc/", getpid(), "/fd/", arenas.own_ ? arenas.own_->get() : -1);
  bool reaches_all = true;
  for (const std::string& text : allgather(host, concat(path, ' ', identity_of(path)))) {
    const std::size_t space = text.find(' ');
    const Peer& peer = arenas.peers_.emplace_back(text.substr(0, space), text.substr(space + 1));
    reaches_all = reaches_all && open_file(peer);
  }
  if (any_rank(host, !reaches_all)) return std::nullopt;
  return arenas;
}

// The path may lead to another file: in another container, or once the rank has ended.
OwnedDescriptor PeerArenas::open_file(const Peer& peer) {
  if (peer.identity.empty() || identity_of(peer.path) != peer.identity) {
    errno = ENOENT;
    return OwnedDescriptor();
  }
  return OwnedDescriptor(open(peer.path.c_str(), O_RDWR | O_CLOEXEC));
}

std::byte* PeerArenas::at(int rank, std::uint64_t offset) {
  const std::pair key(rank, offset / kWindowStride * kWindowStride);
  auto found = windows_.find(key);
  if (found == windows_.end()) {
    Window window{{map(peers_[rank], key.second), Unmap{}}, 0};
    found = windows_.emplace(key, std::move(window)).first;
  }
  found->second.last_use = generation_;
  return found->second.memory.get() + (offset - key.second);
}

std::byte* PeerArenas::map(const Peer& peer, std::uint64_t offset) {
  if (windows_.size() >= most_windows()) drop_oldest();
  const OwnedDescriptor file = open_file(peer);
  int error = errno;
  while (file) {
    void* window = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                        static_cast<off_t>(offset));
    if (window != MAP_FAILED) {
      madvise(window, kWindowBytes, MADV_DONTFORK);
      return static_cast<std::byte*>(window);
    }
    error = errno;
    if (error != ENOMEM || !drop_oldest()) break;
  }
  throw Error(ErrorCode::Aborted, concat("the shared memory of another rank cannot be mapped from ",
                                         peer.path, ": ", std::generic_category().message(error),
                                         error == ENOENT ? ". That rank has probably ended." : ""));
}

bool PeerArenas::drop_oldest() {
  const auto oldest = std::ranges::min_element(
      windows_, {}, [](const auto& window) { return window.second.last_use; });
  if (oldest == windows_.end() || oldest->second.last_use == generation_) return false;
  windows_.erase(oldest);
  return true;
}

void PeerArenas::Unmap::operator()(std::byte* window) const {
  munmap(window, kWindowBytes);
}

}  // namespace halay
