#include "runtime/engine/interruption.h"

#include <atomic>

namespace halay {
namespace {

std::atomic<InterruptionCheck> installed_check = nullptr, installed_after_wait = nullptr;
thread_local int uninterruptible_scopes = 0;

}  // namespace

void set_interruption_check(void (*check)()) {
  installed_check = check;
}

InterruptionCheck interruption_check() {
  return uninterruptible_scopes == 0 ? installed_check.load() : nullptr;
}

void set_after_wait(void (*hook)()) {
  installed_after_wait = hook;
}

void after_wait() {
  if (const auto hook = installed_after_wait.load(std::memory_order_relaxed)) hook();
}

Uninterruptible::Uninterruptible() {
  ++uninterruptible_scopes;
}

Uninterruptible::~Uninterruptible() {
  --uninterruptible_scopes;
}

}  // namespace halay
