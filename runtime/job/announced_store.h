#pragma once

#include <halay/settings.h>
#include <halay/store.h>

#include "runtime/job/launcher_choice.h"

namespace halay {

/// Opens the store that MASTER_ADDR and MASTER_PORT name, with the factory of halay/hooks.h. Throws
/// InvalidSetting if one of the three is missing. Only one call may run at a time.
Rendezvous open_announced_store(const AnnouncedJob& job, const Settings& settings);

}  // namespace halay
