#pragma once

// Checked calls of MPI. Only the files of this folder include this one.

#include <mpi.h>

#include "runtime/transport/mpi/module.h"
#include "runtime/transport/transport.h"

namespace halay::mpi {

/// The runtime's, from the moment that it has loaded this module.
inline Callbacks callbacks{};

/// The thread that runs connect() says so first. After halt_start_thread(), it never returns from
/// check().
void mark_start_thread();
bool halt_start_thread();

/// Such as "Open MPI v5.0.11". That of the library in use, which may not be that of the headers.
std::string library_version();

/// Throws Aborted, naming `call` and any `peer`, unless `code` is MPI_SUCCESS.
void check(int code, const char* call, int peer = kAnyPeer);

/// Waits for a request, and sleeps while it does, which MPI's own waits do not. False at the
/// deadline.
bool wait(MPI_Request& request, Clock::time_point deadline = Clock::time_point::max());

/// MPI cannot take back a send or a collective. This keeps `owner` until the request is complete.
void keep_until_complete(MPI_Request request, std::shared_ptr<void> owner);

/// All ranks of `parent` must call it.
MPI_Comm duplicate(MPI_Comm parent);

/// Owns a communicator, on which errors are returned.
class Communicator {
 public:
  explicit Communicator(MPI_Comm comm);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  MPI_Comm get() const { return comm_; }
  int rank() const { return rank_; }
  int size() const { return size_; }

  /// MPI would give its number to a later communicator, which would then get its late messages.
  void never_free() { is_kept_ = true; }

 private:
  MPI_Comm comm_;
  int rank_ = 0;
  int size_ = 0;
  bool is_kept_ = false;
};

}  // namespace halay::mpi
