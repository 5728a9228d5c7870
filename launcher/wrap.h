#pragma once

#include "launcher/command.h"

namespace halay::launcher {

/// Gives this rank its share of the host's cores, as a thread count and, with `bind`, as an
/// affinity mask, and then becomes `command`. What the user has set stays as it is.
[[noreturn]] void wrap_rank(Command command, bool bind);

}  // namespace halay::launcher
