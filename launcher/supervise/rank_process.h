#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "launcher/base/process.h"

namespace halay::launcher {

/// A rank's program and all that it starts, in a process group of their own. So the supervisor
/// survives whatever ends them, and they do not survive the supervisor.
///
/// Where a function takes `runtime`, that is the process that has called init(), or 0. It need not
/// be the program, which may be a script.
class RankProcess {
 public:
  /// The child calls `prepare`. Throws Failure.
  RankProcess(const Command& command, const std::function<void()>& prepare);

  /// The program's status as waitpid gives it, once it has ended.
  std::optional<int> poll();

  bool is_stopped(pid_t runtime) const;

  /// Whether the process that ask_to_end() is meant for has a handler for `signal`.
  bool handles(int signal, pid_t runtime) const;

  /// Sends SIGTERM, or `signal` if only that has a handler. The runtime's own children get neither,
  /// since PyTorch raises an error in the middle of a save when a data loader's worker dies. Only
  /// the first call counts.
  void ask_to_end(int signal, pid_t runtime);

  /// Whether one of the processes that were asked still runs.
  bool is_ending() const;

  void signal_group(int signal) const;

  /// Also those that have left the group.
  void kill_all() const;

  /// Lets the processes that a successful program has left behind outlive this one.
  void release() const;

 private:
  Pipe lifeline_ = make_pipe();
  pid_t child_;
  std::optional<int> status_;
  std::optional<std::vector<pid_t>> asked_;
};

}  // namespace halay::launcher
