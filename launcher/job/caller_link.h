#pragma once

// Under `halayrun --call`, the standard input is a socket to the program that has started halayrun,
// which is halay.run() in Python. Each rank's standard input is a socket too.
//
// All that the caller sends goes to every rank. The caller gets lines, in the order of the events:
//   answer RANK LENGTH         followed by that many of the bytes that the rank has sent
//   ended RANK STATUS TOLD     as in launcher/channel/connection.h
//   trouble                    the job has failed, so any later failure may be a consequence
//
// In an elastic job, RANK is a worker's number. Workers that start later get the same bytes, and
// the caller also hears of each round:
//   member WORKER ROUND RANK SIZE

#include <sys/types.h>

#include <deque>
#include <map>
#include <string>

#include "launcher/base/descriptor.h"
#include "launcher/base/poller.h"
#include "launcher/channel/hub.h"
#include "runtime/elastic/protocol.h"

namespace halay::launcher {

/// halayrun's end of that socket. No call blocks, and the slower side sets the pace.
class CallerLink {
 public:
  /// `window` is each rank's first credit. An elastic job has 0 `ranks`, and calls add().
  CallerLink(Hub& hub, int ranks, long window);

  void add(int worker) { ranks_.try_emplace(worker); }
  void forget(int worker) { ranks_.erase(worker); }
  void take(int worker, const elastic::Assignment& assignment);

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
    std::size_t sent = 0;
    int round = 0;
    bool has_answered = false;
    bool has_ended = false;
  };

  bool have_all_room() const;
  void write_to_ranks();
  void write_to_caller();

  Hub& hub_;
  Descriptor socket_;
  pid_t caller_;
  long window_;
  bool is_elastic_;
  std::map<int, Rank> ranks_;
  std::string received_;     // From the caller. An elastic job keeps all, for workers to come.
  std::size_t dropped_ = 0;  // The bytes before those.
  std::deque<std::string> unsent_;
  bool has_trouble_ = false;
  bool knows_cause_ = false;
};

}  // namespace halay::launcher
