#pragma once

#include "launcher/base/process.h"

namespace halay::launcher {

struct Binding {
  std::string description;  ///< Its cores and threads, for --verbose.
  std::string warning;      ///< May be empty.
};

/// Gives this rank its share of the host's cores, as a thread count and, with `bind`, as an
/// affinity mask. What the user has set stays as it is.
Binding bind_rank(bool bind);

/// Calls bind_rank, and then replaces this process with `command`.
[[noreturn]] void wrap_rank(Command command, bool bind, bool verbose);

}  // namespace halay::launcher
