#pragma once

// The signals that halayrun gets while it runs a job, and how they shape its exit.

#include <csignal>
#include <functional>
#include <optional>

#include "launcher/base/signal_queue.h"
#include "launcher/channel/hub.h"
#include "launcher/job/caller_link.h"
#include "launcher/job/grace_period.h"
#include "launcher/job/relay.h"

namespace halay::launcher {

bool is_ignored(int signal);

/// A signal that this process has inherited as ignored, as under nohup, stays ignored.
sigset_t signals_to_handle();

/// Of those that have come, it gives `grace` the ones that end the job, and the ranks the others.
void take_signals(const SignalQueue& signals, Hub& hub, GracePeriod& grace, Duration now);

/// Passes on what a job that has ended has left unsent, by calling `step`, which must advance
/// `now`. Returns the code to exit with. After a signal to end, it dies of that signal instead.
int drain_and_exit(int code, Relay& relay, const std::optional<CallerLink>& caller,
                   const GracePeriod& grace, const Duration& now,
                   const std::function<void()>& step);

}  // namespace halay::launcher
