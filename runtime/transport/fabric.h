#pragma once

// What depends on whether the ranks talk over TCP, or over a faster network or memory.

#include <cstddef>
#include <filesystem>

namespace halay {

/// Whether MPI and UCX have something better than TCP between this machine and others: an active
/// RDMA port or a Slingshot card under `devices`, which their settings do not rule out.
bool has_fast_fabric(const std::filesystem::path& devices = "/sys/class");

/// Open MPI sends up to 64 KiB over TCP at once. A longer message first asks the receiver, and the
/// answer queues behind the receiver's own data, which leaves a slow link idle a fifth of the time.
inline constexpr std::size_t kTcpMessageBytes = std::size_t{63} << 10;

/// The longest message of a tensor's bytes.
inline std::size_t bulk_bytes(bool is_over_tcp) {
  return is_over_tcp ? kTcpMessageBytes : std::size_t{1} << 30;
}

}  // namespace halay
