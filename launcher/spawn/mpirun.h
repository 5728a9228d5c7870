#pragma once

#include "launcher/base/descriptor.h"
#include "launcher/base/process.h"

namespace halay::launcher {

/// The running mpirun, which gets this process's signals. There can be only one.
class Mpirun {
 public:
  explicit Mpirun(const Command& command);

  /// What it prints within `limit`, on either stream.
  std::string read(Duration limit);

  /// Its exit code, once it has ended.
  std::optional<int> poll();

  /// Whether a signal has ended it.
  bool was_killed() const { return was_killed_; }

  /// See SupervisorConfig::has_other_hosts. Only the first call counts.
  void release_supervisors();

  /// Tells it to end the job, and kills it if it has not within seconds: it would wait for a lost
  /// host without a limit.
  void end();

  /// Whether a signal has told this process to end.
  static bool is_interrupted();

  /// Dies of that signal, which tells a calling shell to stop its script too.
  [[noreturn]] static void die();

 private:
  Descriptor output_;
  std::optional<int> code_;
  bool was_killed_ = false;
  bool has_released_ = false;
};

}  // namespace halay::launcher
