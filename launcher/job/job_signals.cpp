#include "launcher/job/job_signals.h"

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

}  // namespace halay::launcher
