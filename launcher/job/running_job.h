#pragma once

#include "launcher/base/job_clock.h"
#include "launcher/base/signal_queue.h"
#include "launcher/channel/store_server.h"
#include "launcher/job/caller_link.h"
#include "launcher/job/conclusion.h"
#include "launcher/job/grace_period.h"
#include "launcher/job/monitor.h"
#include "launcher/job/relay.h"

namespace halay::launcher {

/// halayrun's main loop, from the spawner's start to the last line.
class RunningJob {
 public:
  /// `timeline` is the file that the user expects, if any. Throws Failure.
  RunningJob(Spawner& spawner, Hub& hub, Monitor monitor, Duration grace_period,
             std::string timeline, bool has_caller);

  /// Returns the code to exit with. After a signal to end, it dies of that signal instead.
  int run();

 private:
  void step();
  void serve_caller();
  void release_supervisors();
  Outcome judge();

  Spawner& spawner_;
  Hub& hub_;
  SignalQueue signals_;  // Before the relay's thread.
  Relay relay_;
  std::optional<CallerLink> caller_;
  StoreServer store_;
  Monitor monitor_;
  GracePeriod grace_;
  std::string timeline_;

  JobClock clock_;
  Duration now_{0}, last_tick_{0};
  std::optional<Duration> released_at_;
  std::optional<std::string> bad_ending_;  // From before any rank was killed.
};

}  // namespace halay::launcher
