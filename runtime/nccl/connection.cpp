#include "runtime/nccl/connection.h"

#include <halay/error.h>

#include <thread>
#include <utility>

#include "runtime/common/backoff.h"
#include "runtime/common/text.h"

namespace halay::cuda {

void Connection::check(ncclResult_t code, const char* call) const {
  if (code == ncclSuccess || code == ncclInProgress) return;
  throw Error(ErrorCode::Aborted,
              concat(call, " failed: ", ncclGetErrorString(code), ". ", ncclGetLastError(comm_)));
}

bool Connection::exchange_id() {
  if (!std::exchange(id_requested_, true)) {
    // The library may be another than the header's: LibTorch brings its own.
    int version = 0;
    check(ncclGetVersion(&version), "ncclGetVersion");
    if (version < NCCL_VERSION(2, 14, 0)) {
      throw Error(ErrorCode::Aborted,
                  concat("the NCCL library has version code ", version, ", and 2.14 is needed"));
    }
    if (rank() == 0) check(ncclGetUniqueId(&id_), "ncclGetUniqueId");
    if (size() > 1) {
      mpi::check(MPI_Ibcast(&id_, sizeof(id_), MPI_BYTE, 0, members_.get(), &id_request_),
                 "MPI_Ibcast");
    }
  }
  return size() == 1 || mpi::test({&id_request_, 1});
}

bool Connection::settled() {
  if (comm_ == nullptr) {
    if (!exchange_id()) return false;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    check(ncclCommInitRankConfig(&comm_, size(), id_, rank(), &config), "ncclCommInitRankConfig");
  }
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
  check(state, "NCCL");
  return state == ncclSuccess;
}

void Connection::close() {
  if (comm_ == nullptr) return;
  const Clock::time_point start = Clock::now();
  ncclResult_t state = ncclCommFinalize(comm_);
  while (state == ncclInProgress && Clock::now() - start < std::chrono::seconds(10)) {
    std::this_thread::sleep_for(polling_interval(Clock::now() - start));
    if (ncclCommGetAsyncError(comm_, &state) != ncclSuccess) break;
  }
  if (state != ncclSuccess) return abort();
  ncclCommDestroy(std::exchange(comm_, nullptr));
}

void Connection::abort() {
  if (comm_ != nullptr) ncclCommAbort(std::exchange(comm_, nullptr));
}

}  // namespace halay::cuda
