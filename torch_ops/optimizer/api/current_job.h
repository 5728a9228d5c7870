#pragma once

#include <halay/runtime.h>

namespace halay::detail {

/// For the entry points of an optimizer that was made on the process-wide runtime. Throws
/// InvalidUsage if `runtime` has been shut down, and init() has started another since.
inline void require_current_job(const Runtime& runtime) {
  if (runtime.running() || !is_initialized()) return;
  throw Error(ErrorCode::InvalidUsage,
              "this distributed optimizer belongs to a job that has been shut down. Make a new one "
              "after init().");
}

}  // namespace halay::detail
