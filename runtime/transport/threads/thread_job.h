#pragma once

#include <optional>

#include "runtime/transport/bootstrap.h"

namespace halay::threads {

/// What goes wrong on purpose. The seed decides the delays, but not how the threads are scheduled.
struct Faults {
  unsigned seed = 0;
  /// A message is late by up to this, so it can be overtaken by those of other senders.
  Duration longest_delay{0};
  /// This rank is killed when the job sends its `kill_at`th message. All its calls then throw, its
  /// messages that have not arrived are lost, and the other ranks get errors that name it.
  std::optional<int> victim{};
  std::uint64_t kill_at = 1;
};

/// A job whose ranks are threads of this process: a connection for each, by rank.
std::vector<JobConnection> connect(int size, const Faults& faults = {});

}  // namespace halay::threads
