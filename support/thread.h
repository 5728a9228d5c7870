#pragma once

#include <pthread.h>

#include <csignal>

namespace halay {

/// What each of Halay's threads calls first. `name` has at most 15 characters.
inline void enter_background_thread(const char* name) {
  pthread_setname_np(pthread_self(), name);
  sigset_t signals;  // The application's handlers belong on its own threads.
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace halay
