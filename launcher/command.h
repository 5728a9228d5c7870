#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <stdexcept>
#include <utility>

#include "launcher/words.h"

namespace halay::launcher {

/// A program and its arguments.
using Command = Words;

/// Environment variables by name.
using Variables = std::map<std::string, std::string>;

/// The exit code for a bad option or input file.
inline constexpr int kUsage = 2;

/// Ends halayrun with a message and an exit code.
struct Failure : std::runtime_error {
  Failure(int code, const std::string& message) : std::runtime_error(message), code(code) {}
  int code;
};

/// The exit code that goes with an exception.
int code_of(const std::exception& error);

/// What errno means.
std::string system_reason();

/// Prints a line as halayrun's own, in one write.
void tell_user(const std::string& message);

/// Empty if it is not set.
std::string variable(const char* name);

Variables environment();

/// Of this program.
std::string own_path();

/// An open file, or none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  /// What can be read without waiting. Closes the file at its end.
  std::string read_some();

 private:
  int number_;
};

/// Writes all of `bytes`, waiting as needed. False, with errno, if that fails.
bool write_all(int file, std::string_view bytes);

/// Neither end is inherited by programs, and reading does not wait.
struct Pipe {
  Descriptor reader, writer;
};
Pipe make_pipe();

/// Where a shell would find `program`. Throws Failure with the shell's code: 127 if it is missing,
/// 126 if it cannot be run.
std::string find_program(const std::string& program);

/// Becomes `command`, or throws Failure.
[[noreturn]] void execute(Command command);

/// Starts a child that calls `prepare` and becomes `command`. It gets `orphan_signal` if this
/// process dies first.
pid_t spawn(const Command& command, int orphan_signal, const std::function<void()>& prepare);

/// A child without input, whose two outputs are collected. It is killed if it outlives this.
class Capture {
 public:
  explicit Capture(const Command& command);
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture();

  /// Takes what has come, without waiting. Once the child has ended, gives its exit code.
  std::optional<int> advance();

  const std::string& output() const { return output_; }

 private:
  Descriptor reader_;
  pid_t pid_;
  std::string output_;
  std::optional<int> code_;
};

/// A status of waitpid as a shell gives it: 128 + N for signal N.
int exit_code(int status);

}  // namespace halay::launcher
