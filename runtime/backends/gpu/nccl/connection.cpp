#include "runtime/backends/gpu/nccl/connection.h"

#include <halay/error.h>

#include <thread>
#include <utility>

#include "runtime/backends/gpu/cuda/stream.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/supervisor_link.h"
#include "support/backoff.h"
#include "support/text.h"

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

// What the launch thread uses. It may outlive the Connection.
struct Connection::Comm {
  void check(ncclResult_t code, const char* call) const {
    if (code == ncclSuccess || code == ncclInProgress) return;
    if (code == ncclRemoteError) tell_launcher("broken");
    const std::string_view detail = ncclGetLastError(handle);
    throw Error(ErrorCode::Aborted,
                concat(call, " failed: ", ncclGetErrorString(code), detail.empty() ? "" : ": ",
                       detail, kNewLine, "NCCL_DEBUG=INFO makes NCCL tell more."));
  }

  bool is_in_progress() const {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(handle, &state), "ncclCommGetAsyncError");
    check(state, "NCCL");
    return state == ncclInProgress;
  }

  // Waits for a call that a nonblocking communicator has left to its own thread.
  void finish(ncclResult_t code, const char* call) const {
    check(code, call);
    if (code != ncclInProgress) return;
    const Clock::time_point start = Clock::now();
    while (!is_given_up && is_in_progress()) {
      std::this_thread::sleep_for(polling_interval(Clock::now() - start));
    }
  }

  template <typename Calls>
  void in_group(Calls calls) const {
    check(ncclGroupStart(), "ncclGroupStart");
    try {
      calls();
    } catch (const Error&) {
      ncclGroupEnd();
      throw;
    }
    finish(ncclGroupEnd(), "ncclGroupEnd");
  }

  void abort() {
    if (handle != nullptr && !is_ended.exchange(true)) ncclCommAbort(handle);
  }

  cudaStream_t stream = nullptr;
  ncclComm_t handle = nullptr;
  std::atomic<bool> is_set_up = false;  // Publishes `handle`.
  std::atomic<bool> is_given_up = false;
  std::atomic<bool> is_ended = false;
};

Connection::Connection(const Channel& members, std::shared_ptr<Device> device, cudaStream_t stream,
                       std::function<void()> wake)
    : members_(members), device_(std::move(device)), stream_(stream) {
  if (size() > 1) thread_.emplace(device_, std::move(wake));
}

Connection::~Connection() {
  if (!comm_) return;
  launch([](Comm& comm) {
    comm.finish(ncclCommFinalize(comm.handle), "ncclCommFinalize");
    if (!comm.is_given_up && !comm.is_ended.exchange(true)) ncclCommDestroy(comm.handle);
  });
  if (!thread_->wait(std::chrono::seconds(10)) || !comm_->is_ended) abort();
}

// A call that has not begun by the time of an abort must not, since the communicator may be gone.
void Connection::launch(std::function<void(Comm&)> call) {
  thread_->post([comm = comm_, call = std::move(call)] {
    if (!comm->is_given_up) call(*comm);
  });
}

std::optional<ncclUniqueId> Connection::exchange_id() {
  ncclUniqueId id{};
  if (!ids_) {
    if (rank() == 0) Comm().check(ncclGetUniqueId(&id), "ncclGetUniqueId");
    ids_.emplace(members_, std::string(id.internal, rank() == 0 ? sizeof(id.internal) : 0));
  }
  if (!ids_->progress()) return std::nullopt;
  ids_->result().front().copy(id.internal, sizeof(id.internal));
  return id;
}

bool Connection::settled() {
  if (size() == 1) return true;
  if (!comm_) {
    const std::optional<ncclUniqueId> id = exchange_id();
    if (!id) return false;
    comm_ = std::make_shared<Comm>();
    comm_->stream = stream_;
    launch([id = *id, rank = rank(), size = size()](Comm& comm) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 1;
      comm.finish(ncclCommInitRankConfig(&comm.handle, size, id, rank, &config),
                  "ncclCommInitRankConfig");
      comm.is_set_up = true;
    });
  }
  if (!thread_->is_idle()) return false;
  return !comm_->is_in_progress();
}

void Connection::all_reduce(const std::byte* send, std::byte* receive, std::size_t bytes,
                            const Reduction& reduction) {
  if (size() == 1) {
    copy(send, receive, bytes);
    return;
  }
  launch([=](const Comm& comm) {
    comm.finish(
        ncclAllReduce(send, receive, bytes / size_of(reduction.dtype), type_of(reduction.dtype),
                      op_of(reduction.op), comm.handle, comm.stream),
        "ncclAllReduce");
  });
}

void Connection::all_gather(const std::byte* send, std::byte* receive, std::size_t bytes_each) {
  if (size() == 1) {
    copy(send, receive, bytes_each);
    return;
  }
  launch([=](const Comm& comm) {
    comm.finish(ncclAllGather(send, receive, bytes_each, ncclUint8, comm.handle, comm.stream),
                "ncclAllGather");
  });
}

void Connection::reduce_scatter(const std::byte* send, std::byte* receive, std::size_t bytes_each,
                                const Reduction& reduction) {
  if (size() == 1) {
    copy(send, receive, bytes_each);
    return;
  }
  launch([=](const Comm& comm) {
    comm.finish(
        ncclReduceScatter(send, receive, bytes_each / size_of(reduction.dtype),
                          type_of(reduction.dtype), op_of(reduction.op), comm.handle, comm.stream),
        "ncclReduceScatter");
  });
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
  launch([to = std::vector(outgoing.begin(), outgoing.end()),
          from = std::vector(incoming.begin(), incoming.end()), own = rank()](const Comm& comm) {
    comm.in_group([&] {
      for (int peer = 0; peer < std::ssize(to); ++peer) {
        if (peer == own) continue;
        for (const Piece& piece : to[peer].pieces) {
          comm.check(ncclSend(piece.input, piece.bytes, ncclUint8, peer, comm.handle, comm.stream),
                     "ncclSend");
        }
        for (const Piece& piece : from[peer].pieces) {
          comm.check(ncclRecv(piece.output, piece.bytes, ncclUint8, peer, comm.handle, comm.stream),
                     "ncclRecv");
        }
      }
    });
  });
}

void Connection::broadcast(std::span<const Lane> lanes) {
  if (size() == 1) {
    for (const Piece& piece : lanes.front().pieces) copy(piece.input, piece.output, piece.bytes);
    return;
  }
  launch([all = std::vector(lanes.begin(), lanes.end())](const Comm& comm) {
    comm.in_group([&] {
      for (const Lane& lane : all) {
        for (const Piece& piece : lane.pieces) {
          const std::byte* send = piece.input != nullptr ? piece.input : piece.output;
          comm.check(ncclBroadcast(send, piece.output, piece.bytes, ncclUint8, lane.source,
                                   comm.handle, comm.stream),
                     "ncclBroadcast");
        }
      }
    });
  });
}

void Connection::copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  if (from == to) return;
  cuda::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_),
              "cudaMemcpyAsync");
}

// NCCL promises a safe abort only while no other call is inside it. A call that does not return
// waits for a lost peer, and earlier kernels may be waiting too, so then there is no other way.
bool Connection::abort() {
  if (!comm_) return true;
  const std::shared_ptr<Comm> comm = std::exchange(comm_, nullptr);
  comm->is_given_up = true;
  const bool is_stuck = !thread_->wait(kPatience / 4);
  if (is_stuck && comm->is_set_up) {
    LaunchThread second(device_, nullptr);
    second.post([comm] { comm->abort(); });
    return second.wait(patience_with_queued_work()) && thread_->wait(kPatience / 4);
  }
  thread_->post([comm] { comm->abort(); });
  // A set-up that is stuck has no kernels.
  return is_stuck || thread_->wait(patience_with_queued_work());
}

}  // namespace halay::cuda
