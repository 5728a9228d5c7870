#include "runtime/backends/shm/striping.h"

#include <algorithm>
#include <filesystem>
#include <string>

namespace halay {

// A job may have many process sets, and a container only 64 MB, so speed gets a small share.
int stripes_for(double cores, std::size_t host_bytes, std::uintmax_t free_bytes) {
  const std::uintmax_t budget = std::min(free_bytes / 16, std::uintmax_t{64} << 20);
  const std::uintmax_t wanted = std::min(static_cast<int>(cores), Striping::kMostStripes);
  return std::max(static_cast<int>(std::min(wanted, budget / host_bytes)), 1);
}

Striping agree_on_striping(Bootstrap& host, double cores, std::size_t region_bytes) {
  std::error_code error;
  const std::uintmax_t free_bytes = std::filesystem::space("/dev/shm", error).available;
  int stripes = stripes_for(cores, region_bytes * host.size(), error ? 0 : free_bytes);
  for (const std::string& theirs : allgather(host, std::to_string(stripes))) {
    stripes = std::min(stripes, std::stoi(theirs));
  }
  return {.stripes = stripes, .cores = static_cast<int>(cores)};
}

}  // namespace halay
