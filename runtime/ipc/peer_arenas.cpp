#include "runtime/ipc/peer_arenas.h"

#include <fcntl.h>
#include <halay/error.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>

#include "runtime/core/process.h"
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
    arenas.processes_.push_back(std::stoi(text.substr(text.find_first_of("0123456789"))));
    reaches_all &= arenas.files_.emplace_back(
                       open_file(text.substr(0, space), text.substr(space + 1))) != nullptr;
  }
  if (any_rank(host, !reaches_all)) return std::nullopt;
  return arenas;
}

// Null if it cannot be opened. The path may lead to another file, as in another container.
PeerArenas::File PeerArenas::open_file(const std::string& path, const std::string& identity) {
  struct OpenFiles {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<const OwnedDescriptor>> by_identity;
  };
  if (identity.empty() || identity_of(path) != identity) return nullptr;
  auto& open_files = of_this_process<OpenFiles>();
  const std::scoped_lock lock(open_files.mutex);
  std::erase_if(open_files.by_identity, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<const OwnedDescriptor>& known = open_files.by_identity[identity];
  if (File file = known.lock()) return file;
  File file = std::make_shared<const OwnedDescriptor>(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!*file) return nullptr;
  known = file;
  return file;
}

// Its number means the same here, since its file was found under that.
bool PeerArenas::has_ended(int rank) const {
  return kill(processes_[rank], 0) != 0 && errno == ESRCH;
}

std::byte* PeerArenas::at(int rank, std::uint64_t offset) {
  const std::pair key(rank, offset / kWindowStride * kWindowStride);
  auto found = windows_.find(key);
  if (found == windows_.end()) {
    Window window{{map(*files_[rank], key.second), Unmap{}}, 0};
    found = windows_.emplace(key, std::move(window)).first;
  }
  found->second.last_use = generation_;
  return found->second.memory.get() + (offset - key.second);
}

std::byte* PeerArenas::map(const OwnedDescriptor& file, std::uint64_t offset) {
  if (windows_.size() >= most_windows()) drop_oldest();
  while (true) {
    void* window = mmap(nullptr, kWindowBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(),
                        static_cast<off_t>(offset));
    if (window != MAP_FAILED) {
      madvise(window, kWindowBytes, MADV_DONTFORK);
      return static_cast<std::byte*>(window);
    }
    if (const int error = errno; error != ENOMEM || !drop_oldest()) {
      throw Error(ErrorCode::Aborted, "the shared memory of another rank cannot be mapped: " +
                                          std::generic_category().message(error));
    }
  }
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
