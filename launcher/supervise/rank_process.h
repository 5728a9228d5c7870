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
  /// The child calls `prepare`, which makes `input` its standard input. Throws Failure.
  RankProcess(const Command& command, int input, const std::function<void()>& prepare);

  /// The program's status as waitpid gives it, once it has ended. Call it several times a second.
  std::optional<int> poll();

  /// As of the last poll(): all processes have ended, or one has stopped to use the terminal.
  bool is_gone() const { return is_gone_; }
  bool wants_terminal() const { return wants_terminal_; }

  bool is_stopped(pid_t runtime) const;

  /// Whether the process that ask_to_end() is meant for has a handler for `signal`.
  bool handles(int signal, pid_t runtime) const;

  /// Sends SIGTERM, or `signal` if only that has a handler. Only the first call counts.
  ///
  /// Only the runtime gets it at once. PyTorch would raise an error in the middle of a save if a
  /// data loader's worker died, and a wrapper might pass the signal on a second time. The wrappers
  /// are stopped, so that they cannot go on to their next command, and get SIGTERM after the
  /// runtime's end.
  void ask_to_end(int signal, pid_t runtime);

  /// Notes which processes have no part in saving: those that exist already, unless they read from
  /// a pipe, as a filter of the output does. Only the first call counts.
  void note_bystanders();

  /// Sends those SIGTERM.
  void end_bystanders();

  /// For a signal with which the job goes on. It spares the processes that it would end, if there
  /// is a runtime to take it.
  void pass_on(int signal, pid_t runtime) const;

  /// Also those that have left the group.
  void kill_all() const;

  /// Lets the processes that a successful program has left behind outlive this one.
  void release() const;

 private:
  std::string input_;  // As /proc names it.
  Pipe lifeline_ = make_pipe();
  pid_t child_;
  std::optional<int> status_;
  bool is_gone_ = false, wants_terminal_ = false, has_asked_ = false;
  pid_t saver_ = 0;  // The runtime that was asked to end.
  std::vector<pid_t> wrappers_;
  std::optional<std::vector<pid_t>> bystanders_;
};

}  // namespace halay::launcher
