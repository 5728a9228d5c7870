#pragma once

// The runtimes that init() has started, one after another.

#include <halay/runtime.h>

#include <list>
#include <memory>
#include <mutex>
#include <optional>

namespace halay {

class Instances {
 public:
  /// Must be held for start().
  static std::unique_lock<std::mutex> lock();

  /// Starts a runtime and makes it the process-wide one. No other may be running.
  static Runtime& start(const Members& members, const std::optional<Settings>& settings);

  /// That of the newest runtime, whether or not it is running. Throws InvalidUsage before init().
  static Engine& newest_engine();

  static Engine& engine_of(Runtime& runtime) { return *runtime.engine_; }

 private:
  static void free_old_engine(std::list<Runtime>& runtimes);
};

}  // namespace halay
