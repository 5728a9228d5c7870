#pragma once

// The threads that complete futures, and so run the application's callbacks. A callback may wait
// for another future, so the pool grows: tasks start in order, each once the one before has ended,
// has started an op or has run for a millisecond.

#include <functional>

#include "support/clock.h"

namespace halay::dist {

/// Runs `task`, which must not throw, on one of those threads. Thread-safe and quick.
void post_callback(std::function<void()> task);

bool is_callback_thread();

/// The calling task is about to wait, so the next should not wait for it.
void let_next_callback_start();

/// For the end of an interpreter: waits up to `patience` for the posted tasks, and starts no more.
void stop_callbacks(Duration patience);
bool are_callbacks_stopped();

}  // namespace halay::dist
