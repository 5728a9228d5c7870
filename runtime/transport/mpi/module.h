#pragma once

// The seam between the runtime and libhalay_mpi.so, which holds all calls of MPI. Neither links the
// other, so the one module also serves programs that hold the runtime's objects themselves.

#include "runtime/transport/mpi/job.h"

namespace halay::mpi {

/// What the module needs of the runtime's state.
struct Callbacks {
  /// A call of MPI has failed. Throws if a better cause than MPI's own is known.
  void (*on_failure)();
  /// Throws once the job is known to have lost a rank.
  void (*check_job)();
};

/// Made once, and never destroyed, since exit handlers use it.
class Module {
 public:
  /// The thread that starts MPI or connects says so first, for halt_start().
  virtual void enter_start_thread() = 0;
  virtual void start() = 0;

  /// Throws unless MPI runs with threads. Only the first `before_finalize` counts.
  virtual void attach(void (*before_finalize)()) = 0;
  virtual int world_size() = 0;
  virtual JobConnection connect(const Members& members, bool spans_hosts,
                                const Awaited& awaited) = 0;

  /// The library's name and version. It does not start MPI.
  virtual std::string version() = 0;

  // As in finalize.h.
  virtual bool must_finalize() = 0;
  virtual void finalize() = 0;
  virtual bool meet_to_finalize(Duration limit) = 0;
  virtual void announce_work() = 0;
  virtual std::vector<int> take_working_ranks() = 0;
  virtual bool halt_start() = 0;
  virtual bool finalize_alone() = 0;

 protected:
  ~Module() = default;
};

/// The module's only exported symbol.
extern "C" [[gnu::visibility("default")]] Module* halay_mpi_module(const Callbacks* callbacks);

}  // namespace halay::mpi
