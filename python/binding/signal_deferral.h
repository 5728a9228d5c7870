#pragma once

#include <vector>

#include "python/binding/binding.h"

namespace halay::python {

/// Keeps Python's signal handlers from running between begin() and end(). A handler that saves a
/// checkpoint must not find the ranks in the middle of a sharded update. Both take the GIL.
class [[gnu::visibility("hidden")]] SignalDeferral {
 public:
  /// Does nothing a second time, nor off the main thread, where no handler runs.
  void begin();

  /// Runs the handlers of the signals that have come, and throws what they raise.
  void end();

 private:
  bool has_begun_ = false;
  std::vector<std::pair<int, py::object>> handlers_;
  std::vector<int> arrived_;
};

}  // namespace halay::python
