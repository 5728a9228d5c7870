#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/elastic/worker.h"

namespace halay::launcher {

/// Collects who has left or come until training goes on, so that each change takes one line.
class ChangeLog {
 public:
  /// `what` follows the worker's name: "joined".
  void note(const Worker& worker, const std::string& what);

  /// For an event that is no worker's coming or going.
  void note(const std::string& text);

  /// Training has been at a halt `since` then, or longer.
  void note_halt(Duration since);

  /// "rank 1 (a) exited with code 3; ranks 2-3 (b) joined", or nothing.
  std::string take_list();

  /// The same as a sentence, with a space after it.
  std::string take_events();

  /// The whole line, if there has been a halt.
  std::optional<std::string> take_resumption(int round, int size, Duration now);

 private:
  struct Event {
    int round;  // In which the workers had these ranks.
    std::string host, what;
    std::vector<int> ranks;
  };

  std::vector<Event> events_;
  int unnamed_ = 0;
  std::optional<Duration> halted_since_;
};

}  // namespace halay::launcher
