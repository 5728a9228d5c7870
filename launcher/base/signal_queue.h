#pragma once

#include <sys/signalfd.h>

#include <csignal>
#include <optional>

#include "launcher/base/descriptor.h"

namespace halay::launcher {

/// From now on, these signals are read from a file rather than delivered. Make it before any
/// thread.
class SignalQueue {
 public:
  explicit SignalQueue(const sigset_t& signals);
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;

  int file() const { return file_.get(); }
  std::optional<signalfd_siginfo> next() const;

 private:
  Descriptor file_;
};

/// Blocks only `signal` from now on, or none for 0.
void block_only(int signal);

/// Dies of `signal`, which tells a calling shell to stop its script too.
[[noreturn]] void die_of(int signal);

}  // namespace halay::launcher
