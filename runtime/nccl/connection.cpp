#include "runtime/nccl/connection.h"

#include <halay/error.h>

#include <future>
#include <thread>
#include <utility>

#include "runtime/common/backoff.h"
#include "runtime/common/job.h"
#include "runtime/common/text.h"
#include "runtime/common/thread.h"

namespace halay::cuda {
namespace {

ncclDataType_t type_of(DataType dtype) {
  switch (dtype) {
    case DataType::Float16: return ncclFloat16;
    case DataType::BFloat16: return ncclBfloat16;
    case DataType::Float32: return ncclFloat32;
    case DataType::Float64: return ncclFloat64;
    case DataType::Int8: return ncclInt8;
    case DataType::Int32: return ncclInt32;
    case DataType::Int64: return ncclInt64;
    case DataType::UInt8: return ncclUint8;
    case DataType::UInt32: return ncclUint32;
    case DataType::UInt64: return ncclUint64;
    default: throw Error(ErrorCode::Aborted, concat("NCCL cannot reduce ", name_of(dtype)));
  }
}

ncclRedOp_t op_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::Min: return ncclMin;
    case ReduceOp::Max: return ncclMax;
    case ReduceOp::Product: return ncclProd;
    default: return ncclSum;
  }
}

}  // namespace

Connection::~Connection() {
  if (comm_ == nullptr) return;
  const Clock::time_point start = Clock::now();
  ncclResult_t state = ncclCommFinalize(comm_);
  if (state == ncclSuccess) state = ncclInProgress;  // Only the communicator's state counts.
  while (state == ncclInProgress && Clock::now() - start < std::chrono::seconds(10)) {
    std::this_thread::sleep_for(polling_interval(Clock::now() - start));
    if (ncclCommGetAsyncError(comm_, &state) != ncclSuccess) state = ncclInternalError;
  }
  state == ncclSuccess ? ncclCommDestroy(comm_) : ncclCommAbort(comm_);
}

void Connection::check(ncclResult_t code, const char* call) const {
  if (code == ncclSuccess || code == ncclInProgress) return;
  if (code == ncclRemoteError) tell_launcher("broken");
  const std::string_view detail = ncclGetLastError(comm_);
  throw Error(ErrorCode::Aborted,
              concat(call, " failed: ", ncclGetErrorString(code), detail.empty() ? "" : ": ",
                     detail, kNewLine, "NCCL_DEBUG=INFO makes NCCL tell more."));
}

bool Connection::exchange_id() {
  if (!std::exchange(id_requested_, true)) {
    if (rank() == 0) check(ncclGetUniqueId(&id_), "ncclGetUniqueId");
    mpi::check(MPI_Ibcast(&id_, sizeof(id_), MPI_BYTE, 0, members_.get(), &id_request_),
               "MPI_Ibcast");
  }
  return mpi::test({&id_request_, 1});
}

bool Connection::settled() {
  if (size() == 1) return true;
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

void Connection::all_reduce(const std::byte* send, std::byte* receive, std::size_t bytes,
                            const Reduction& reduction) {
  if (size() == 1) return copy(send, receive, bytes);
  check(ncclAllReduce(send, receive, bytes / size_of(reduction.dtype), type_of(reduction.dtype),
                      op_of(reduction.op), comm_, stream_),
        "ncclAllReduce");
}

void Connection::all_gather(const std::byte* send, std::byte* receive, std::size_t bytes_each) {
  if (size() == 1) return copy(send, receive, bytes_each);
  check(ncclAllGather(send, receive, bytes_each, ncclUint8, comm_, stream_), "ncclAllGather");
}

void Connection::reduce_scatter(const std::byte* send, std::byte* receive, std::size_t bytes_each,
                                const Reduction& reduction) {
  if (size() == 1) return copy(send, receive, bytes_each);
  check(ncclReduceScatter(send, receive, bytes_each / size_of(reduction.dtype),
                          type_of(reduction.dtype), op_of(reduction.op), comm_, stream_),
        "ncclReduceScatter");
}

template <typename Calls>
void Connection::in_group(Calls calls) {
  check(ncclGroupStart(), "ncclGroupStart");
  try {
    calls();
  } catch (const Error&) {
    ncclGroupEnd();
    throw;
  }
  check(ncclGroupEnd(), "ncclGroupEnd");
}

void Connection::exchange_rows(const std::byte* send, std::byte* receive, std::size_t bytes_each) {
  std::vector<Lane> rows(size());
  for (int peer = 0; peer < size(); ++peer) {
    rows[peer].append(send + peer * bytes_each, receive + peer * bytes_each, bytes_each);
  }
  exchange(rows, rows);
}

void Connection::exchange(std::span<const Lane> outgoing, std::span<const Lane> incoming) {
  for (const Piece& piece : outgoing[rank()].pieces) copy(piece.input, piece.output, piece.bytes);
  if (size() == 1) return;
  in_group([&] {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      for (const Piece& piece : outgoing[peer].pieces) {
        check(ncclSend(piece.input, piece.bytes, ncclUint8, peer, comm_, stream_), "ncclSend");
      }
      for (const Piece& piece : incoming[peer].pieces) {
        check(ncclRecv(piece.output, piece.bytes, ncclUint8, peer, comm_, stream_), "ncclRecv");
      }
    }
  });
}

void Connection::broadcast(std::span<const Lane> lanes) {
  if (size() == 1) {
    for (const Piece& piece : lanes.front().pieces) copy(piece.input, piece.output, piece.bytes);
    return;
  }
  in_group([&] {
    for (const Lane& lane : lanes) {
      for (const Piece& piece : lane.pieces) {
        check(ncclBroadcast(piece.input != nullptr ? piece.input : piece.output, piece.output,
                            piece.bytes, ncclUint8, lane.source, comm_, stream_),
              "ncclBroadcast");
      }
    }
  });
}

void Connection::copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  if (from == to) return;
  cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_),
              "cudaMemcpyAsync");
}

// ncclCommAbort waits for kernels that have yet to start, so it gets a thread that can be left
// behind.
bool Connection::abort() {
  if (comm_ == nullptr) return true;
  std::packaged_task<void()> task([comm = std::exchange(comm_, nullptr), device = device_] {
    enter_background_thread("halay-abort");
    device->try_select();
    const IgnoreCaptures ignore_captures;
    ncclCommAbort(comm);
  });
  const std::future<void> done = task.get_future();
  std::thread thread(std::move(task));
  const bool in_time = done.wait_for(kPatience) == std::future_status::ready;
  in_time ? thread.join() : thread.detach();
  return in_time;
}

}  // namespace halay::cuda
