#pragma once

#include "launcher/base/process.h"

namespace halay::launcher {

struct Binding {
  std::string description;  ///< Of its cores and threads.
  std::string warning;      ///< May be empty.
};

/// Gives this rank its share of the host's cores, as a thread count and, with `bind`, as an
/// affinity mask. What the user has set stays as it is.
Binding bind_rank(bool bind);

/// Does that, and then becomes `command`.
[[noreturn]] void wrap_rank(Command command, bool bind, bool verbose);

}  // namespace halay::launcher
