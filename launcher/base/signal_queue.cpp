#include "launcher/base/signal_queue.h"

#include <unistd.h>

#include <cstdlib>

#include "launcher/base/failure.h"

namespace halay::launcher {

SignalQueue::SignalQueue(const sigset_t& signals)
    : file_(signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC)) {
  if (!file_) throw Failure(EXIT_FAILURE, "cannot watch for signals: " + system_reason());
  sigprocmask(SIG_SETMASK, &signals, nullptr);
}

std::optional<signalfd_siginfo> SignalQueue::next() const {
  signalfd_siginfo info{};
  if (read(file_.get(), &info, sizeof(info)) <= 0) return std::nullopt;
  return info;
}

void block_only(int signal) {
  sigset_t signals;
  sigemptyset(&signals);
  if (signal != 0) sigaddset(&signals, signal);
  sigprocmask(SIG_SETMASK, &signals, nullptr);
}

void die_of(int signal) {
  static_cast<void>(std::signal(signal, SIG_DFL));
  sigset_t others;
  sigfillset(&others);
  sigdelset(&others, signal);
  sigprocmask(SIG_SETMASK, &others, nullptr);
  static_cast<void>(raise(signal));
  _exit(128 + signal);  // The first process of a container does not die of it.
}

}  // namespace halay::launcher
