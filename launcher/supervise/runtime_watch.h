#pragma once

#include <optional>
#include <string>

#include "launcher/channel/uplink.h"
#include "launcher/supervise/runtime_socket.h"

namespace halay::launcher {

/// What a supervisor knows of the Halay in its rank. It passes the runtime's notices on to
/// halayrun, and the store's values both ways.
class RuntimeWatch {
 public:
  /// Puts its socket's name into the environment. Throws Failure.
  explicit RuntimeWatch(Uplink& uplink);

  void watch(Poller& poller) const {
    socket_.watch(poller);
    if (timeline_) timeline_->watch(poller);
  }

  /// Call after each wait.
  void advance();

  void take_value(const std::string& piece) { socket_.send("value " + piece); }
  void take_timeline_state(const std::string& state) {
    if (timeline_) timeline_->send(state);
  }
  void tell_of_failure(const std::string& text) { socket_.tell_of_failure(text); }

  /// The process that has called init(), while it lives. 0 if there is none.
  pid_t process() const { return socket_.process(); }

  bool has_called_init() const { return has_called_init_; }

  /// It has closed its connections, so other ranks may fail of that before it has ended.
  bool has_aborted() const { return has_aborted_; }

  /// In an elastic job: the runtime's own handler has got a SIGTERM, so the program has none.
  bool has_caught_sigterm() const { return has_caught_sigterm_; }

  /// The text of that notice.
  const std::string& traced() const { return traced_; }

  /// Call several times a second while the rank's program runs. True once if the runtime has died
  /// and its script goes on, since the other ranks would wait for it.
  bool has_vanished(Clock::time_point now);

 private:
  void take_notice(const StringList& notice);

  Uplink& uplink_;
  RuntimeSocket socket_;
  std::optional<RuntimeSocket> timeline_;  // In an elastic job.
  std::string traced_;
  bool has_called_init_ = false, has_aborted_ = false, has_caught_sigterm_ = false;
  bool is_needed_ = false;  // It has yet to leave the job.
  Clock::time_point seen_at_ = Clock::now();
};

}  // namespace halay::launcher
