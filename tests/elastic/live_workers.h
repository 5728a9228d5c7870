#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>

namespace halay::test {

/// A process of worker.cpp, as far as its log has been read.
struct LiveWorker {
  int number = 0;
  pid_t pid = 0;  ///< 0 until it has said.
  int slot = 0;
  int host = 0;                       ///< The number of its test host, or 0.
  int round = 0, rank = 0, size = 0;  ///< Of the round in which it last resumed.
  std::int64_t commits = 0;           ///< In that round.
  bool has_failed = false;            ///< That round has.
  std::streamoff bytes_read = 0;
};

/// Follows the logs of a running job.
class LiveWorkers {
 public:
  explicit LiveWorkers(std::string folder) : folder_(std::move(folder)) {}

  /// Reads what is new, and forgets the workers that have ended.
  void update();

  /// By their numbers.
  const std::map<int, LiveWorker>& all() const { return live_; }

 private:
  void read_log(LiveWorker& worker) const;

  std::string folder_;
  std::map<int, LiveWorker> live_, silent_;
  std::set<std::string> known_logs_;
};

}  // namespace halay::test
