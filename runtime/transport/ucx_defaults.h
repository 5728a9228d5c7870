#pragma once

#include "support/environment.h"

namespace halay {

/// UCX reads these while it loads, and only from the environment. They keep it from taking the
/// application's signals, from starting a thread for its file system, and from spending 0.4 s on
/// hooks for malloc and mmap.
inline Variables ucx_defaults(bool keeps_memory_hooks) {
  Variables defaults{{"UCX_ERROR_SIGNALS", ""},
                     {"UCX_HANDLE_ERRORS", "none"},
                     {"UCX_DEBUG_SIGNO", "0"},
                     {"UCX_VFS_ENABLE", "n"}};
  if (!keeps_memory_hooks) defaults.emplace("UCX_MEM_EVENTS", "no");
  return defaults;
}

}  // namespace halay
