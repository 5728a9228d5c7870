#pragma once

#include <string>
#include <utility>
#include <vector>

#include "launcher/elastic/worker.h"

namespace halay::launcher {

/// What the state machines of an elastic job want done, in this order. A number is a worker's.
struct Actions {
  struct Start {
    int number;
    Slot slot;
    elastic::Assignment place;  ///< The one that it is likely to get.
  };

  std::vector<Start> starts;
  std::vector<std::pair<int, StringList>> orders;  ///< For supervisors; see connection.h.
  std::vector<int> cut_off;  ///< Their supervisors take no orders, and are to be killed.
  std::string departures;    ///< If a round forms: who has left in order since the last, and why.
  std::string cause;  ///< If a round forms: the first worker that the last has lost, and how.
  std::vector<std::pair<int, elastic::Assignment>> assignments;
  std::vector<int> forgotten;
  StringList lines;  ///< For the user.
};

}  // namespace halay::launcher
