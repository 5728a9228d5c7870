#include "runtime/transport/ucx/own_files.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <filesystem>

#include "runtime/transport/descriptors.h"

namespace halay::ucx {
namespace {

// `call` is getsockname or getpeername. 0 unless it is an Internet socket.
template <typename Call>
int port_by(Call call, int socket) {
  sockaddr_in6 address{};  // An address of IPv4 has its port in the same place.
  socklen_t size = sizeof(address);
  if (call(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return 0;
  const bool has_port = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  return has_port ? ntohs(address.sin6_port) : 0;
}

bool is_listening(int socket) {
  int listens = 0;
  socklen_t size = sizeof(listens);
  return getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size) == 0 && listens != 0;
}

}  // namespace

FileSnapshot::FileSnapshot() {
  namespace fs = std::filesystem;
  std::error_code error, ignored;
  for (fs::directory_iterator file("/proc/self/fd", error), end; !error && file != end;
       file.increment(error)) {
    targets_[std::stoi(file->path().filename())] = fs::read_symlink(*file, ignored);
  }
}

std::map<int, std::string> FileSnapshot::new_files() const {
  const FileSnapshot now;
  std::map<int, std::string> files;
  for (const auto& [number, target] : now.targets_) {
    const auto old = targets_.find(number);
    if (!target.starts_with('/') && (old == targets_.end() || old->second != target))
      files[number] = target;
  }
  return files;
}

std::vector<int> FileSnapshot::seal_new_files() const {
  std::vector<int> ports;
  for (const auto& [file, target] : new_files()) {
    fcntl(file, F_SETFD, FD_CLOEXEC);
    const int port = port_by(getsockname, file);
    if (port == 0 || !is_listening(file)) continue;
    keep_from_forks(file);
    ports.push_back(port);
  }
  return ports;
}

void FileSnapshot::seal_new_connections(const std::vector<int>& own_ports,
                                        const std::vector<int>& peer_ports) const {
  for (const auto& [file, target] : new_files()) {
    if (target == "anon_inode:[timerfd]") fcntl(file, F_SETFD, FD_CLOEXEC);
    if (std::ranges::count(own_ports, port_by(getsockname, file)) == 0 &&
        std::ranges::count(peer_ports, port_by(getpeername, file)) == 0) {
      continue;
    }
    fcntl(file, F_SETFD, FD_CLOEXEC);
    keep_from_forks(file);
  }
}

}  // namespace halay::ucx
