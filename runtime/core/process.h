#pragma once

// What every part of the runtime has to know about its process's forks and exit.

namespace halay {

using ExitHandler = void (*)(int status, void* unused);

/// Registers `at_exit` and starts to watch for forks. Only the first call counts.
void install_process_hooks(ExitHandler at_exit);

/// Call once CUDA is in use. Exit handlers run in reverse order, and the shutdown needs the driver,
/// so this registers the handler again.
void exit_before_cuda();

/// True in the child of a fork, which has no engine's thread and no right to MPI's state.
bool is_forked_child();

/// Throws InvalidUsage in such a child.
void require_original_process();

}  // namespace halay
