#pragma once

namespace halay {

/// Counts SIGUSR1 and SIGUSR2 from now on, each unless the application has a use for it.
void listen_for_inquiries();

/// How many have come. Thread-safe.
unsigned count_inquiries();

}  // namespace halay
