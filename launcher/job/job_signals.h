#pragma once

// The signals that halayrun gets while it runs a job.

#include <csignal>

#include "launcher/base/signal_queue.h"
#include "launcher/channel/hub.h"
#include "launcher/job/grace_period.h"

namespace halay::launcher {

bool is_ignored(int signal);

/// A signal that this process has inherited as ignored, as under nohup, stays ignored.
sigset_t signals_to_handle();

/// Of those that have come, it gives `grace` the ones that end the job, and the ranks the others.
void take_signals(const SignalQueue& signals, Hub& hub, GracePeriod& grace, Duration now);

}  // namespace halay::launcher
