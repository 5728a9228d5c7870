#include "launcher/placement/core_share.h"

#include <algorithm>
#include <list>

namespace halay::launcher {

std::vector<Core> share_of(const std::vector<Core>& cores, int local_rank, int local_size,
                           const std::vector<Gpu>& gpus) {
  const auto count = std::ssize(cores);
  if (count < local_size) return {};
  std::list<Core> free(cores.begin(), cores.end());
  std::vector<std::vector<Core>> shares(local_size);
  const auto take = [&](int rank, std::ptrdiff_t most, const auto& fits) {
    most = std::min(most, count * (rank + 1) / local_size - count * rank / local_size);
    for (auto core = free.begin(); core != free.end() && std::ssize(shares[rank]) < most;) {
      if (fits(*core)) {
        shares[rank].push_back(*core);
        core = free.erase(core);
      } else {
        ++core;
      }
    }
  };
  for (int rank = 0; rank < local_size && std::ssize(gpus) >= local_size; ++rank) {
    const std::vector<int>& cpus = gpus[rank].cpus;
    const auto is_near = [&](const Core& core) {
      return std::ranges::count(cpus, core.front()) > 0;
    };
    const auto competitors =
        std::ranges::count(gpus.begin() + rank, gpus.begin() + local_size, cpus, &Gpu::cpus);
    take(rank, (std::ranges::count_if(free, is_near) + competitors - 1) / competitors, is_near);
  }
  for (int rank = 0; rank <= local_rank; ++rank)
    take(rank, count, [](const Core&) { return true; });
  return shares[local_rank];
}

}  // namespace halay::launcher
