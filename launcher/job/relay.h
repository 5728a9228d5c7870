#pragma once

#include "launcher/channel/hub.h"
#include "launcher/output/async_writer.h"
#include "launcher/output/console.h"
#include "launcher/output/rank_files.h"
#include "launcher/spawn/plan.h"

namespace halay::launcher {

/// Passes the ranks' output on to the user, and the user's input to rank 0. Ranks get credit only
/// while little waits to be written, so a slow reader slows them down.
class Relay {
 public:
  /// The credit with which each side starts, in a job of so many ranks.
  static long window_for(std::size_t ranks);

  /// It leaves the input alone if the job `has_caller`. Throws Failure.
  Relay(const Plan& plan, Hub& hub, bool has_caller);

  void watch(Poller& poller);

  void take(const Hub::Arrival& arrival, Duration now);

  /// Call after each wait. While ranks `are_saving`, more may pile up, so that they do not block.
  void advance(const Poller& poller, bool are_saving);

  /// For a worker of an elastic job that has gone.
  void forget(int rank);

  /// Why the standard streams lack some of the output, if they do.
  std::optional<std::string> explain_lost_output() const;

  bool are_files_whole() const { return !files_.has_failed(); }

  Console& console() { return console_; }
  AsyncWriter& writer() { return writer_; }

 private:
  void read_input();

  Hub& hub_;
  RankFiles files_;
  AsyncWriter writer_;
  Console console_;
  long window_;
  std::map<int, long> owed_;  // Credit, by rank.
  bool has_input_;
  long input_credit_ = 0;
};

}  // namespace halay::launcher
