#include <halay/hooks.h>
#include <unistd.h>

#include <atomic>

#include "runtime/core/process.h"
#include "runtime/core/processes.h"
#include "support/thread.h"

namespace halay {
namespace {

std::atomic<InterruptionCheck> installed_check = nullptr, installed_after_wait = nullptr;
std::atomic<void (*)(Runtime&)> installed_after_init = nullptr;
std::atomic<void (*)(Runtime&)> installed_after_join = nullptr;
std::atomic<StoreFactory> installed_store_factory = nullptr;
std::atomic<const ComputeThreads*> installed_compute_threads = nullptr;
thread_local int uninterruptible_scopes = 0, waiting_scopes = 0;

// It asks the system, since the fork may have come before this library was loaded.
bool is_fork_without_exec() {
  static std::atomic<pid_t> first_to_ask = 0;
  static std::atomic<bool> is_first_a_fork = true;
  const pid_t own = getpid();
  if (pid_t none = 0; first_to_ask.compare_exchange_strong(none, own)) {
    is_first_a_fork = status_of(own).is_fork;
  }
  return first_to_ask != own || is_first_a_fork || is_forked_child();
}

}  // namespace

void set_store_factory(StoreFactory factory) noexcept {
  installed_store_factory = factory;
}

StoreFactory store_factory() {
  return installed_store_factory;
}

void set_interruption_check(void (*check)()) {
  installed_check = check;
}

InterruptionCheck interruption_check() {
  return uninterruptible_scopes == 0 && !is_background_thread ? installed_check.load() : nullptr;
}

void set_after_wait(void (*hook)()) {
  installed_after_wait = hook;
}

void after_wait() {
  const auto hook = installed_after_wait.load(std::memory_order_relaxed);
  if (hook != nullptr && !is_background_thread) hook();
}

void set_after_init(void (*hook)(Runtime&)) noexcept {
  installed_after_init = hook;
}

void after_init(Runtime& runtime) {
  if (const auto hook = installed_after_init.load()) hook(runtime);
}

void set_after_join(void (*hook)(Runtime&)) noexcept {
  installed_after_join = hook;
}

void after_join(Runtime& runtime) {
  if (const auto hook = installed_after_join.load()) hook(runtime);
}

void set_compute_threads(const ComputeThreads* threads) noexcept {
  installed_compute_threads = threads;
}

const ComputeThreads* idle_compute_threads() {
  if (waiting_scopes == 0 || is_background_thread || is_fork_without_exec()) return nullptr;
  return installed_compute_threads;
}

Waiting::Waiting() {
  ++waiting_scopes;
}

Waiting::~Waiting() {
  --waiting_scopes;
}

Uninterruptible::Uninterruptible() {
  ++uninterruptible_scopes;
}

Uninterruptible::~Uninterruptible() {
  --uninterruptible_scopes;
}

}  // namespace halay
