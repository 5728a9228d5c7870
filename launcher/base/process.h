#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>

#include "launcher/base/descriptor.h"
#include "launcher/base/poller.h"
#include "launcher/base/strings.h"

namespace halay::launcher {

/// A program and its arguments.
using Command = StringList;

/// The path of this program.
std::string own_path();

/// Where a shell would find `program`. Throws Failure with the shell's code: 127 if it is missing,
/// 126 if it cannot be run.
std::string find_program(const std::string& program);

/// Takes "NAME=value" to set, and "NAME" to unset.
void set_variables(const StringList& entries, bool overwrite);

/// Replaces this process with `command`, or throws Failure.
[[noreturn]] void execute(Command command);

/// Starts a child that calls `prepare` and becomes `command`. It gets `orphan_signal` if this
/// process dies first.
pid_t spawn(const Command& command, int orphan_signal, const std::function<void()>& prepare);

/// A child whose two outputs are collected. It is killed if it outlives this.
class CapturedProcess {
 public:
  /// A Lasting child reads what send() is given. It has a process group of its own and SIGTERM
  /// blocked, so that it survives the signals that ask a job to save and end.
  enum class Kind { Brief, Lasting };

  explicit CapturedProcess(const Command& command, Kind kind = Kind::Brief);
  CapturedProcess(const CapturedProcess&) = delete;
  CapturedProcess& operator=(const CapturedProcess&) = delete;
  ~CapturedProcess();

  void watch(Poller& poller) const;

  /// Moves input and output without waiting. Returns the exit code once the child has ended.
  std::optional<int> advance();

  /// Adds a line to its input, which advance() passes on.
  void send(const std::string& line) { unsent_ += line + '\n'; }

  const std::string& output() const { return output_; }

  /// Takes the whole lines out of output().
  StringList take_lines() { return launcher::take_lines(output_); }

  /// Unless it has ended.
  void kill() const;

 private:
  void feed();

  Descriptor reader_, writer_;
  pid_t pid_;
  std::string output_, unsent_;
  std::optional<int> code_;
};

/// "exited with code 3", for a status of waitpid.
std::string describe_ending(int status);

/// A status of waitpid as a shell gives it: 128 + N for signal N.
int exit_code(int status);

/// For one of the job's processes that has just ended. LLVM's and Intel's OpenMP keep a file in
/// /dev/shm for each process, which stays if that is killed.
void remove_openmp_file(pid_t pid);

}  // namespace halay::launcher
