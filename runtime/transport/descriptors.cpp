#include "runtime/transport/descriptors.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace halay {
namespace {

// 0 unless it is a socket.
ino_t inode_of_socket(int descriptor) {
  struct stat status{};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// The inode tells whether a number still stands for that socket, so closing one needs no call.
struct PrivateSockets {
  std::mutex mutex;  // Also held through a fork.
  std::map<int, ino_t> inodes;

  // The numbers stay taken, since their owners may yet close them.
  void replace_all() const {
    const OwnedDescriptor nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
    for (const auto& [number, inode] : inodes) {
      if (inode_of_socket(number) == inode) dup3(nothing.get(), number, O_CLOEXEC);
    }
  }
};

PrivateSockets& private_sockets() {
  static auto* const instance = new PrivateSockets;  // Never destroyed: a fork may come later.
  return *instance;
}

}  // namespace

OwnedDescriptor::~OwnedDescriptor() {
  if (number_ >= 0) close(number_);
}

void keep_from_forks(int socket) {
  PrivateSockets& sockets = private_sockets();
  [[maybe_unused]] static const int registered = pthread_atfork(
      [] { private_sockets().mutex.lock(); }, [] { private_sockets().mutex.unlock(); },
      [] {
        private_sockets().replace_all();
        private_sockets().mutex.unlock();
      });
  const std::scoped_lock lock(sockets.mutex);
  if (const ino_t inode = inode_of_socket(socket); inode != 0) sockets.inodes[socket] = inode;
}

bool wait_for_descriptors(std::span<pollfd> descriptors, Duration limit) {
  const auto nanoseconds = std::max(limit, Duration(0)).count();
  const timespec time{.tv_sec = nanoseconds / 1'000'000'000,
                      .tv_nsec = nanoseconds % 1'000'000'000};
  return ppoll(descriptors.data(), descriptors.size(), &time, nullptr) > 0;
}

}  // namespace halay
