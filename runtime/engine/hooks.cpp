#include <halay/hooks.h>

#include <atomic>

#include "support/thread.h"

namespace halay {
namespace {

std::atomic<InterruptionCheck> installed_check = nullptr, installed_after_wait = nullptr;
std::atomic<void (*)(Runtime&)> installed_after_join = nullptr;
std::atomic<StoreFactory> installed_store_factory = nullptr;
thread_local int uninterruptible_scopes = 0;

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

void set_after_join(void (*hook)(Runtime&)) noexcept {
  installed_after_join = hook;
}

void after_join(Runtime& runtime) {
  if (const auto hook = installed_after_join.load()) hook(runtime);
}

Uninterruptible::Uninterruptible() {
  ++uninterruptible_scopes;
}

Uninterruptible::~Uninterruptible() {
  --uninterruptible_scopes;
}

}  // namespace halay
