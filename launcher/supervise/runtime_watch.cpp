#include "launcher/supervise/runtime_watch.h"

#include <unistd.h>

#include "runtime/core/launch_environment.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/elastic/protocol.h"
#include "runtime/elastic/timeline_protocol.h"

namespace halay::launcher {

RuntimeWatch::RuntimeWatch(Uplink& uplink) : uplink_(uplink), socket_(kSupervisorSocket, getpid()) {
  if (any_is_set({elastic::kWorkerVariable})) timeline_.emplace(elastic::kTimelineSocket, getpid());
}

void RuntimeWatch::advance() {
  // First, so that a worker's events reach halayrun before what it has said after them.
  if (timeline_) {
    for (const StringList& message : timeline_->receive())
      uplink_.send(Message{Message::Kind::Timeline, join(message, " ")});
  }
  for (const StringList& notice : socket_.receive()) take_notice(notice);
}

void RuntimeWatch::take_notice(const StringList& notice) {
  const std::string& kind = notice[0];
  has_called_init_ = true;
  if (kind == "init" || kind == "ready") {
    is_needed_ = true;
    has_aborted_ = false;
  }
  if (kind == "unready" || kind == "finalized") is_needed_ = false;
  if (kind == "aborted") has_aborted_ = true;
  if (kind == "leaving") has_caught_sigterm_ = true;
  if (kind == "traced") traced_ = notice[1];
  if (kind == "set") uplink_.send(Message{Message::Kind::Value, notice[1]});
  for (const char* known :
       {"init", "ready", "unready", "error", "timeline", "traced", "broken", "finalize",
        "finalized", "watch", "enlist", "resumed", "finish", "leaving", "grouped"}) {
    if (kind == known) uplink_.send(notice);
  }
}

bool RuntimeWatch::has_vanished(Clock::time_point now) {
  using namespace std::chrono_literals;
  // How long a script may outlive a runtime that has died before that counts as the rank's failure.
  constexpr Duration kTimeForScript = 500ms;
  if (now - seen_at_ < 50ms) return false;  // Not a read of /proc for each piece of output.
  if (!is_needed_ || process() != 0) seen_at_ = now;
  if (now - seen_at_ < kTimeForScript) return false;
  is_needed_ = false;
  return true;
}

}  // namespace halay::launcher
