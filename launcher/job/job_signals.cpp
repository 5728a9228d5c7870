#include "launcher/job/job_signals.h"

#include <cstdlib>

#include <string>

namespace halay::launcher {

bool is_ignored(int signal) {
  struct sigaction action{};
  return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

sigset_t signals_to_handle() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2}) {
    if (!is_ignored(signal)) sigaddset(&signals, signal);
  }
  return signals;
}

void take_signals(const SignalQueue& signals, Hub& hub, GracePeriod& grace, Duration now) {
  while (const auto info = signals.next()) {
    const auto signal = static_cast<int>(info->ssi_signo);
    if (signal == SIGUSR1 || signal == SIGUSR2) {
      hub.send_to_all({"signal", std::to_string(signal)});
    } else if (signal == SIGTSTP) {
      hub.send_to_all({"signal", std::to_string(SIGSTOP)});
      static_cast<void>(raise(SIGSTOP));
      hub.send_to_all({"signal", std::to_string(SIGCONT)});
    } else if (signal != SIGCHLD) {
      grace.take_signal(signal, now);
    }
  }
}

int drain_and_exit(int code, Relay& relay, const std::optional<CallerLink>& caller,
                   const GracePeriod& grace, const Duration& now,
                   const std::function<void()>& step) {
  using namespace std::chrono_literals;
  // A reader may take its time, unless the user wants the job to end.
  const auto has_unsent = [&] {
    return relay.writer().queued() > 0 || (caller && caller->has_unsent());
  };
  for (std::optional<Duration> deadline; has_unsent(); step()) {
    if (grace.signal() != 0 && !deadline) deadline = now + (grace.is_over() ? 1s : 5s);
    if (deadline && now >= *deadline) break;
  }
  if (grace.signal() == SIGPIPE && is_ignored(SIGPIPE)) return EXIT_FAILURE;
  if (grace.signal() != 0) die_of(grace.signal());
  return code;
}

}  // namespace halay::launcher
