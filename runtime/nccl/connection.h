#pragma once

#include <nccl.h>

#include "runtime/mpi/communicator.h"

namespace halay::cuda {

/// A nonblocking NCCL communicator, which is set up a step at a time. The rank's device must be
/// current for every call.
class Connection {
 public:
  explicit Connection(mpi::Communicator members) : members_(std::move(members)) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { abort(); }

  /// Goes on with the set-up, and says whether NCCL has queued all that was asked of it. Until it
  /// has, nothing else may go to NCCL or to its stream. Throws Aborted for an asynchronous error.
  bool settled();

  /// Throws Aborted unless `code` is success or "in progress".
  void check(ncclResult_t code, const char* call) const;

  /// After all work has finished. Every rank must call it.
  void close();

  /// Stops running kernels, whatever the other ranks do.
  void abort();

  ncclComm_t get() const { return comm_; }
  int rank() const { return members_.rank(); }
  int size() const { return members_.size(); }

 private:
  bool exchange_id();

  mpi::Communicator members_;
  bool id_requested_ = false;
  MPI_Request id_request_ = MPI_REQUEST_NULL;
  ncclUniqueId id_{};
  ncclComm_t comm_ = nullptr;
};

}  // namespace halay::cuda
