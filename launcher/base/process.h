#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>

#include "launcher/base/descriptor.h"
#include "launcher/base/strings.h"

namespace halay::launcher {

/// A program and its arguments.
using Command = StringList;

/// The path of this program.
std::string own_path();

/// Where a shell would find `program`. Throws Failure with the shell's code: 127 if it is missing,
/// 126 if it cannot be run.
std::string find_program(const std::string& program);

/// Replaces this process with `command`, or throws Failure.
[[noreturn]] void execute(Command command);

/// Starts a child that calls `prepare` and becomes `command`. It gets `orphan_signal` if this
/// process dies first.
pid_t spawn(const Command& command, int orphan_signal, const std::function<void()>& prepare);

/// A child without input, whose two outputs are collected. It is killed if it outlives this.
class CapturedProcess {
 public:
  explicit CapturedProcess(const Command& command);
  CapturedProcess(const CapturedProcess&) = delete;
  CapturedProcess& operator=(const CapturedProcess&) = delete;
  ~CapturedProcess();

  /// Collects new output without waiting. Returns the exit code once the child has ended.
  std::optional<int> advance();

  const std::string& output() const { return output_; }

 private:
  Descriptor reader_;
  pid_t pid_;
  std::string output_;
  std::optional<int> code_;
};

/// "exited with code 3", for a status of waitpid.
std::string describe_ending(int status);

/// A status of waitpid as a shell gives it: 128 + N for signal N.
int exit_code(int status);

}  // namespace halay::launcher
