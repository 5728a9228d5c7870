#pragma once

#include <functional>

namespace halay {

/// Calls `task` with each number below `tasks`, on LibTorch's intra-op threads, and waits for all.
void run_on_intra_op_threads(int tasks, const std::function<void(int)>& task);

}  // namespace halay
