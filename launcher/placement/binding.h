#pragma once

#include "launcher/base/process.h"

namespace halay::launcher {

struct Seat {
  std::string description;  ///< Of its cores and threads.
  std::string warning;      ///< May be empty.
};

/// Gives this rank its share of the host's cores, as a thread count and, with `bind`, as an
/// affinity mask. What the user has set stays as it is.
Seat take_seat(bool bind);

/// Does that, and then becomes `command`.
[[noreturn]] void wrap_rank(Command command, bool bind, bool verbose);

}  // namespace halay::launcher
