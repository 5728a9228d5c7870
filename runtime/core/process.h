#pragma once

// What every part of the runtime has to know about its process's forks and exit.

#include <atomic>

namespace halay {

using ExitHandler = void (*)(int status, void* unused);

/// Registers `at_exit` and starts to watch for forks. Only the first call counts.
void install_process_hooks(ExitHandler at_exit);

/// Registers the handler again, if there is one. Exit handlers run in reverse order, so it then
/// runs before those of a library that has just been loaded.
void renew_exit_handler();

/// Call once CUDA is in use, since the shutdown needs the driver. Renews the handler only once.
void exit_before_cuda();

/// How many forks lie between the process that installed the hooks and this one.
int fork_generation();

/// True in the child of such a fork, which has no right to MPI's state.
inline bool is_forked_child() {
  return fork_generation() > 0;
}

/// Throws InvalidUsage unless this process is of that generation. A child has none of the threads
/// of what its parent has made.
void require_generation(int generation);

/// The one T of this process, which is never destroyed. The child of a fork gets a new one, since
/// another thread may have been in the middle of using the parent's.
template <typename T>
T& of_this_process() {
  struct Instance {
    int generation;
    const Instance* parents;  // Only so that it does not count as a leak.
    T value{};
  };
  static std::atomic<Instance*> newest = nullptr;
  Instance* known = newest;
  while (known == nullptr || known->generation != fork_generation()) {
    auto* const made = new Instance{fork_generation(), known};
    if (newest.compare_exchange_strong(known, made)) return made->value;
    delete made;
  }
  return known->value;
}

}  // namespace halay
