#include "launcher/placement.h"

namespace halay::launcher {

std::vector<Core> share_of(const std::vector<Core>& cores, int local_rank, int local_size) {
  const auto count = std::ssize(cores);
  if (count < local_size) return {};
  return {cores.begin() + count * local_rank / local_size,
          cores.begin() + count * (local_rank + 1) / local_size};
}

}  // namespace halay::launcher
