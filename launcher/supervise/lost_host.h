#pragma once

#include "support/clock.h"

namespace halay::launcher {

/// How long a host may be silent before halayrun ends the job, or 0 for no limit. It is three
/// quarters of HALAY_LOST_HOST_TIME_SECONDS, so that halayrun names the host before the ranks fail:
/// they know only their neighbours. Throws Failure for a bad value.
Duration lost_host_limit();

/// How often a supervisor reports that it is alive, under that limit.
Duration heartbeat_interval(Duration limit);

}  // namespace halay::launcher
