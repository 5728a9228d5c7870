#pragma once

// What the trace of an elastic job says about the job as a whole. Times are microseconds.

#include <string>
#include <vector>

namespace halay::report {

/// The parts of the time from the first sync to the end of training.
struct TimeShares {
  double useful = 0;
  double committing = 0;
  double rolled_back = 0;  ///< From a failed round's last commit to its end.
  double recovering = 0;
  double waiting = 0;  ///< For halayrun to form a round.
  double syncing = 0;

  double total() const {
    return useful + committing + rolled_back + recovering + waiting + syncing;
  }
};

/// From one round that has trained to the next.
struct Change {
  double time = 0;
  int round = 0;  ///< The new one.
  int size_before = 0, size = 0;
  std::vector<int> left, came;  ///< Workers.
  std::string cause;            ///< The first failure, and why others have left in order.
  double lost = 0;              ///< From the last commit to the end of the sync.
  double steps_rolled_back = 0;
};

struct ElasticSummary {
  double rounds = 0;
  int least_size = 0, most_size = 0;
  TimeShares time;
  double change_count = 0;
  std::vector<Change> changes;  ///< The first 10,000.

  std::string ending;  ///< The reason in halayrun's TIMELINE_END. Empty without one.
  int status = 0;
  std::string last_line;
};

}  // namespace halay::report
