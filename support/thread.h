#pragma once

#include <pthread.h>

#include <csignal>
#include <future>
#include <thread>
#include <utility>

namespace halay {

/// True on Halay's own threads.
inline thread_local bool is_background_thread = false;

/// What each of Halay's threads calls first. `name` has at most 15 characters.
inline void enter_background_thread(const char* name) {
  is_background_thread = true;
  pthread_setname_np(pthread_self(), name);
  sigset_t signals;  // The application's handlers belong on its own threads.
  sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

/// Runs `work` on a thread of its own. Unlike std::async's, the future can be dropped unfinished.
template <typename Work>
auto start_detached(const char* name, Work work) {
  std::packaged_task<decltype(work())()> task([name, work = std::move(work)]() mutable {
    enter_background_thread(name);
    Work once = std::move(work);  // What it holds is freed before the result is ready.
    return once();
  });
  auto result = task.get_future();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace halay
