#include "runtime/core/process.h"

#include <halay/error.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

namespace halay {
namespace {

std::atomic<int> forks = 0;
std::atomic<ExitHandler> exit_handler = nullptr;

}  // namespace

void install_process_hooks(ExitHandler at_exit) {
  if (exit_handler.exchange(at_exit) != nullptr) return;
  if (on_exit(at_exit, nullptr) != 0 || pthread_atfork(nullptr, nullptr, [] { ++forks; }) != 0) {
    throw Error(ErrorCode::Aborted, "the exit and fork handlers cannot be registered");
  }
}

void renew_exit_handler() {
  if (const ExitHandler at_exit = exit_handler) on_exit(at_exit, nullptr);
}

void exit_before_cuda() {
  const ExitHandler at_exit = exit_handler;
  if (at_exit == nullptr) return;
  [[maybe_unused]] static const int registered = on_exit(at_exit, nullptr);
}

int fork_generation() {
  return forks;
}

void require_generation(int generation) {
  if (forks == generation) return;
  throw Error(ErrorCode::InvalidUsage,
              "this process is a fork of a rank, and only the rank itself can run collectives");
}

}  // namespace halay
