#pragma once

// What halayrun does before any job, whether it is fixed or elastic.

#include <halay/settings.h>

#include "launcher/channel/hub.h"

namespace halay::launcher {

/// Undoes what would confuse this process, and returns the limit on open files that it had.
long tidy_inheritance();

/// A bad setting gets one message here, rather than one from each rank. Throws Failure.
Settings read_settings();

/// With this host's addresses.
Ticket ticket_of(const Hub& hub);

}  // namespace halay::launcher
