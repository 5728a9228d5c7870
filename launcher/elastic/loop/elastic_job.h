#pragma once

#include <optional>
#include <string>

#include "launcher/base/job_clock.h"
#include "launcher/base/signal_queue.h"
#include "launcher/channel/store_server.h"
#include "launcher/elastic/coordinator.h"
#include "launcher/elastic/loop/daemons.h"
#include "launcher/hosts/discovery.h"
#include "launcher/job/caller_link.h"
#include "launcher/job/conclusion.h"
#include "launcher/job/grace_period.h"
#include "launcher/job/relay.h"
#include "launcher/output/job_timeline.h"

namespace halay::launcher {

/// halayrun's main loop in an elastic job. It feeds the Coordinator, and does what that says.
class ElasticJob {
 public:
  /// `plan` has the fixed hosts, if any. `timeline` is the file that the user expects, if any.
  /// Throws Failure.
  ElasticJob(const Rules& rules, const Plan& plan, Hub& hub, Daemons::Setup setup,
             std::string timeline, bool has_caller);

  /// Returns the code to exit with. After a signal to end, it dies of that signal instead.
  int run();

 private:
  void step();
  bool take_arrivals(const Poller& poller);
  bool take_news_of_daemons();
  bool take_news_of_discovery();
  void act(const Actions& actions);
  void end_timeline();
  Outcome judge() const;
  void say(const std::string& line);

  Hub& hub_;
  SignalQueue signals_;  // Before the relay's thread.
  Relay relay_;
  StoreServer store_;
  Daemons daemons_;
  std::optional<Discovery> discovery_;
  std::optional<CallerLink> caller_;
  Coordinator coordinator_;
  GracePeriod grace_;
  std::string timeline_;
  JobTimeline trace_;
  bool has_called_init_ = false, has_joined_ = false, has_timeline_ = false;

  JobClock clock_;
  Duration now_{0}, next_tick_{0};
};

}  // namespace halay::launcher
