#pragma once

// Under `halayrun --call`, the standard input is a socket to the program that has started halayrun,
// which is halay.run() in Python. Each rank's standard input is a socket too.
//
// All that the caller sends goes to every rank. The caller gets lines, in the order of the events:
//   answer RANK LENGTH         followed by that many of the bytes that the rank has sent
//   ended RANK STATUS TOLD     as in launcher/channel/connection.h
//   trouble                    the job has failed, so any later failure may be a consequence

#include <sys/types.h>

#include <deque>
#include <string>
#include <vector>

#include "launcher/base/descriptor.h"
#include "launcher/base/poller.h"
#include "launcher/channel/hub.h"

namespace halay::launcher {

/// halayrun's end of that socket. No call blocks, and the slower side sets the pace.
class CallerLink {
 public:
  /// `window` is each rank's first credit.
  CallerLink(Hub& hub, int ranks, long window);

  void watch(Poller& poller) const;

  void take(const Hub::Arrival& arrival);

  /// Only the first call counts.
  void take_trouble();

  /// Call after each wait.
  void advance();

  /// The job's failure began with a rank that has sent its exception. The caller can then tell the
  /// cause better than the order of the ranks' exits does.
  bool knows_cause() const { return knows_cause_; }

  bool is_gone() const;
  bool has_unsent() const { return !unsent_.empty() && !is_gone(); }

 private:
  struct Rank {
    long credit = 0;  // For the caller's bytes.
    long owed = 0;    // For its own.
    bool has_answered = false;
    bool has_ended = false;
  };

  bool have_all_room() const;
  void read_from_caller();
  void write_to_caller();

  Hub& hub_;
  Descriptor socket_;
  pid_t caller_;
  long window_;
  std::vector<Rank> ranks_;
  std::deque<std::string> unsent_;
  bool has_trouble_ = false;
  bool knows_cause_ = false;
};

}  // namespace halay::launcher
