#pragma once

// Hooks for the layers above the runtime: a language binding, whose signals cannot act while a
// thread waits here, the optimizers, and LibTorch's store and threads.

#include <functional>
#include <memory>
#include <string>

namespace halay {

class KeyValueStore;
class Runtime;

/// Where the ranks of torchrun, or of a launcher like it, meet.
struct StoreAddress {
  std::string host;
  int port = 0;
  bool is_server = false;  ///< This process has to open the store there.
};

/// From now on, init() reaches such a store through `factory`, which may block and throw.
using StoreFactory = std::shared_ptr<KeyValueStore> (*)(const StoreAddress&);
void set_store_factory(StoreFactory factory) noexcept;
StoreFactory store_factory();

/// From now on, a thread that has waited a while for an op or a shutdown calls `check` several
/// times a second, outside the engine. If that throws, so does the wait, and the op stays in
/// flight. Null turns it off.
void set_interruption_check(void (*check)());

/// What the calling thread is to call, or null.
using InterruptionCheck = void (*)();
InterruptionCheck interruption_check();

/// From now on, each thread calls `hook` at the end of a wait for an op, outside the engine.
void set_after_wait(void (*hook)());
void after_wait();

/// From now on, `hook` is called with each new process-wide runtime, before init(), enter() or
/// rejoin() returns. No lock is held, and no op of an earlier runtime writes to a buffer any more.
/// It runs no op.
void set_after_init(void (*hook)(Runtime&)) noexcept;
void after_init(Runtime& runtime);

/// From now on, each rank calls `hook` before join() returns. It may run ops.
void set_after_join(void (*hook)(Runtime&)) noexcept;
void after_join(Runtime& runtime);

/// The threads that compute for the calling thread, and so are idle while it waits for an op.
struct ComputeThreads {
  /// How many there are, with the caller. 1 if they cannot be used now.
  int (*count)();
  /// Calls `task` with each number below `tasks`, at once where it can, and waits for all calls.
  void (*run)(int tasks, const std::function<void(int)>& task);
};

/// From now on, a thread that waits for an op shares large batches with `threads`, which must stay
/// valid. Null turns it off.
void set_compute_threads(const ComputeThreads* threads) noexcept;

/// Null unless the calling thread is one of the application's and is Waiting. Also null in the
/// child of a fork, where a pool would wait for threads that only the parent has.
const ComputeThreads* idle_compute_threads();

/// While it lives, its thread is blocked in a wait, and has no use for its compute threads.
class Waiting {
 public:
  Waiting();
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

/// Does for the runtimes what exit() would, before an _exit().
void end_process(int status);

/// While it lives, its thread's waits run to their end, as they must where no op owns its buffers.
class Uninterruptible {
 public:
  Uninterruptible();
  Uninterruptible(const Uninterruptible&) = delete;
  Uninterruptible& operator=(const Uninterruptible&) = delete;
  ~Uninterruptible();
};

}  // namespace halay
