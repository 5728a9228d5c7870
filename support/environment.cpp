#include "support/environment.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <optional>
#include <string_view>

namespace halay {
namespace {

struct EnvironmentCopy {
  std::mutex mutex;
  std::optional<Variables> variables;
};

EnvironmentCopy& environment_copy() {
  static auto* const instance = new EnvironmentCopy;  // Never destroyed: exit handlers use it.
  // The child of a fork may start a job of its own, and so must not find the mutex locked.
  constexpr auto unlock = [] { instance->mutex.unlock(); };
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { instance->mutex.lock(); }, unlock, unlock);
  return *instance;
}

}  // namespace

Variables environment() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string::npos) variables.emplace(text.substr(0, equals), *entry + equals + 1);
  }
  return variables;
}

void copy_environment() {
  EnvironmentCopy& copy = environment_copy();
  const std::scoped_lock lock(copy.mutex);
  copy.variables = environment();
}

std::string variable(const char* name) {
  EnvironmentCopy& copy = environment_copy();
  const std::scoped_lock lock(copy.mutex);
  if (copy.variables) {
    const auto found = copy.variables->find(name);
    return found != copy.variables->end() ? found->second : "";
  }
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace halay
