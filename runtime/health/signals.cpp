#include "runtime/health/signals.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace halay {
namespace {

std::atomic<unsigned> inquiries = 0;

}  // namespace

void listen_for_inquiries() {
  for (const int signal : {SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    if (sigaction(signal, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) continue;
    action.sa_handler = [](int) { ++inquiries; };
    action.sa_flags = SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

unsigned count_inquiries() {
  return inquiries;
}

}  // namespace halay
