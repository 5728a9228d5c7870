// NCCL's API, with the rules for calling it.

#include <cstring>
#include <thread>
#include <utility>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/memory.h"
#include "tests/gpu/emulator/ring.h"
#include "tests/gpu/emulator/stream.h"

using namespace halay::emulator;
using Kind = Collective::Kind;

namespace {

constexpr ncclResult_t kNcclInjected = ncclSystemError;

std::atomic<Network> network = Network::Working;

std::atomic<std::uint64_t> launches_hash = 0;

void trace_launch(std::span<const Collective> calls) {
  for (const Collective& call : calls) {
    launches_hash =
        launches_hash * 1000003 + call.terms.count * 8 + static_cast<int>(call.terms.kind);
  }
}

// Of any communicator. Two at once could wait for each other across ranks.
std::atomic<int> kernels_running = 0;

}  // namespace

// What the kernels use, which may outlive the communicator.
struct Link {  // NOLINT(misc-use-internal-linkage): ncclComm holds one.
  template <typename... Arguments>
  explicit Link(const Arguments&... arguments) : ring(arguments...) {}

  void run(std::span<const Collective> calls) {
    require(++kernels_running == 1, "kernels of two communicators are not ordered on the device");
    if (calls.front().is_pairwise()) {
      run_together(calls);
    } else {
      for (const Collective& call : calls) run_together({&call, 1});
    }
    --kernels_running;
  }

  void run_together(std::span<const Collective> calls) {
    const Network state = network;
    if (state == Network::Broken || state == Network::Garbled) error = ncclRemoteError;
    while ((state == Network::Silent || state == Network::Broken) && !aborted) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (state == Network::Working && !aborted &&
        (calls[0].is_pairwise() ? ring.run_pairwise(calls, aborted)
                                : ring.run(calls[0], aborted))) {
      return;
    }
    for (const Collective& call : calls) {
      const std::size_t bytes = call.terms.count * size_of(call.terms.type);
      if (call.receive != nullptr)
        std::memset(reach(call.receive, bytes, "NCCL").get(), 0xee, bytes);
    }
  }

  Ring ring;
  std::atomic<bool> aborted = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
};

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name.
  // Ends a call in the background: once `ready` gives true, and the caller has polled a few times.
  ncclResult_t finish_later(std::function<bool()> ready) {
    static const double rate = number_in("HALAY_EMULATED_IN_PROGRESS", 50) / 100.0;
    const bool at_once = !std::bernoulli_distribution(rate)(random);
    pending = std::move(ready);
    polls_left = at_once || blocking ? 0 : 1 + random() % 3;
    while (poll() == ncclInProgress && blocking) {
      if (link->aborted) return ncclInternalError;
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return pending ? ncclInProgress : link->error.load();
  }

  ncclResult_t poll() {
    if (polls_left > 0) {
      --polls_left;
    } else if (pending && pending()) {
      pending = nullptr;
    }
    return link->error != ncclSuccess ? link->error.load() : pending ? ncclInProgress : ncclSuccess;
  }

  ncclResult_t launch(std::vector<Collective> calls) {
    for (std::size_t i = 0; i < calls.size(); ++i)
      calls[i].terms.left_in_group = calls.size() - 1 - i;
    attempt("a launch of NCCL");
    if (!blocking) attempt("a thread of NCCL");
    stream->reserved = true;
    return finish_later([this, calls = std::move(calls)] {
      if (network == Network::Unreachable) return false;
      trace_launch(calls);
      stream->reserved = false;
      last = stream->queue("NCCL", [link = link, calls] { link->run(calls); });
      return true;
    });
  }

  std::shared_ptr<Link> link;
  bool blocking = false;
  std::mt19937 random = make_generator();
  std::mutex in_use{};
  std::function<bool()> pending{};
  unsigned polls_left = 0;
  Stream* stream = nullptr;
  Stream::Point last{};
  bool failure_told = false;
  bool finalized = false;
};

namespace {

struct Group {
  ncclComm* comm = nullptr;
  std::vector<Collective> calls;
  ncclResult_t failure = ncclSuccess;
};

// The calling thread's open group. One at a time, which is all that the product has.
thread_local Group* group = nullptr;

std::unique_lock<std::mutex> use(ncclComm* comm, const char* function) {
  std::unique_lock lock(comm->in_use, std::try_to_lock);
  require(lock.owns_lock(), function, " runs while another thread is inside NCCL");
  return lock;
}

void require_idle(const ncclComm* comm, const char* function) {
  require(!comm->failure_told, function, " follows an error, after which only an abort may");
  require(!comm->pending, function, " follows a call that is still in progress");
  require(!comm->finalized, function, " follows ncclCommFinalize");
}

void check_buffers(const Collective& call, const Ring& ring, const char* function) {
  const std::size_t bytes = call.terms.count * size_of(call.terms.type);
  const bool gathers = call.terms.kind == Kind::AllGather;
  const std::size_t received = gathers ? bytes * ring.size() : bytes;
  require(bytes > 0, function, " has no elements, so this rank would drop it");
  require(call.terms.root >= 0 && call.terms.root < ring.size(), function, " has a bad rank");
  if (call.is_pairwise()) {
    require(is_on_device(call.send != nullptr ? call.send : call.receive), function,
            " got host memory");
    return require(group != nullptr, function, " is outside a group, and could wait for ever");
  }
  const bool scatters = call.terms.kind == Kind::ReduceScatter;
  require(is_on_device(call.send) && is_on_device(call.receive), function, " got host memory");
  require(call.send + (scatters ? ring.rank() * bytes : 0) ==
                  call.receive + (gathers ? ring.rank() * bytes : 0) ||
              call.send + bytes * (scatters ? ring.size() : 1) <= call.receive ||
              call.receive + received <= call.send,
          function, " got buffers that overlap, and not as in place");
  require(call.terms.op != ncclAvg, "ncclAvg rounds its factor to the tensor's type");
}

ncclResult_t submit(const char* function, const Collective::Terms& terms, const void* send,
                    void* receive, ncclComm* comm, cudaStream_t handle) {
  const auto lock = use(comm, function);
  require_idle(comm, function);
  const Collective call{terms, static_cast<const std::byte*>(send),
                        static_cast<std::byte*>(receive)};
  check_buffers(call, comm->link->ring, function);
  Stream* stream = &Stream::of(handle);
  require(comm->stream == nullptr || comm->stream == stream, function, " is on a second stream");
  comm->stream = stream;
  if (!attempt_on_device(function)) {
    comm->failure_told = true;
    if (group != nullptr) group->failure = kNcclInjected;
    return kNcclInjected;
  }
  if (group == nullptr) return comm->launch({call});
  require(group->comm == nullptr || group->comm == comm, "a group has two communicators");
  group->comm = comm;
  group->calls.push_back(call);
  stream->reserved = true;  // Nothing reaches it before the group's end.
  return ncclSuccess;
}

}  // namespace

void halay::emulator::set_network(Network network) {
  ::network = network;
}

std::uint64_t halay::emulator::take_hash_of_launches() {
  return launches_hash.exchange(0);
}

// NOLINTBEGIN(readability-identifier-naming): the parameters have NCCL's names.

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclInvalidUsage: return "invalid usage";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case kNcclInjected: return "injected error";
    default: return "some error";
  }
}

const char* ncclGetLastError(ncclComm_t comm) {
  return comm != nullptr && comm->link->error == ncclInvalidUsage ? "Duplicate GPU detected" : "";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = number_in("HALAY_EMULATED_NCCL", NCCL_VERSION_CODE);
  return attempt(__func__) ? ncclSuccess : kNcclInjected;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  *uniqueId = Ring::make_id();
  return attempt(__func__) ? ncclSuccess : kNcclInjected;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  require(config->magic == fresh.magic, "a config does not start from NCCL_CONFIG_INITIALIZER");
  require(group == nullptr, "a communicator is made inside a group");
  if (!attempt_on_device(__func__)) return kNcclInjected;
  const char* host = std::getenv("NCCL_HOSTID");
  const std::string gpu = halay::concat(visible_gpus()[current_device()], ' ', host ? host : "");
  *comm = new ncclComm{.link = std::make_shared<Link>(commId, rank, nranks, gpu),
                       .blocking = number_in("NCCL_COMM_BLOCKING", config->blocking) != 0};
  return (*comm)->finish_later([link = (*comm)->link] {
    if (!link->ring.is_complete()) return false;
    if (link->ring.has_duplicate_gpus()) link->error = ncclInvalidUsage;
    return true;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto lock = use(comm, __func__);
  if (!attempt_on_device(__func__)) return kNcclInjected;
  *asyncError = comm->poll();
  comm->failure_told |= *asyncError != ncclSuccess && *asyncError != ncclInProgress;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const auto lock = use(comm, __func__);
  require_idle(comm, __func__);
  require(comm->last.has_passed(), "ncclCommFinalize comes before the stream has drained");
  if (!attempt_on_device(__func__)) return kNcclInjected;
  return comm->finish_later([comm] { return comm->finalized = true; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  require(comm->finalized, "ncclCommDestroy can hang unless ncclCommFinalize has finished");
  attempt_on_device(__func__);
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  // As PyTorch relies on, it ends a blocking call of another thread.
  if (comm->blocking) {
    comm->link->aborted = true;
    const std::scoped_lock has_returned(comm->in_use);
  }
  use(comm, __func__);
  require(group == nullptr, "ncclCommAbort runs inside a group that was never closed");
  attempt_on_device(__func__);
  comm->link->aborted = true;
  if (comm->stream != nullptr) comm->stream->reserved = false;
  comm->last.wait();  // The flag ends only a kernel that has started.
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  require(group == nullptr, "groups are nested");
  if (!attempt(__func__)) return kNcclInjected;
  group = new Group;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::unique_ptr<Group> ended(std::exchange(group, nullptr));
  require(ended != nullptr, "ncclGroupEnd has no ncclGroupStart");
  if (!attempt(__func__)) return kNcclInjected;
  if (ended->failure != ncclSuccess || ended->comm == nullptr) return ended->failure;
  const auto lock = use(ended->comm, __func__);
  return ended->comm->launch(std::move(ended->calls));
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, std::size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit(__func__, {Kind::AllReduce, count, datatype, op}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, std::size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::AllGather, sendcount, datatype}, sendbuff, recvbuff, comm, stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, std::size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return submit(__func__, {Kind::Broadcast, count, datatype, ncclSum, root}, sendbuff, recvbuff,
                comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, std::size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return submit(__func__, {Kind::ReduceScatter, recvcount, datatype, op}, sendbuff, recvbuff, comm,
                stream);
}

ncclResult_t ncclSend(const void* sendbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::Send, count, datatype, ncclSum, peer}, sendbuff, nullptr, comm,
                stream);
}

ncclResult_t ncclRecv(void* recvbuff, std::size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return submit(__func__, {Kind::Receive, count, datatype, ncclSum, peer}, nullptr, recvbuff, comm,
                stream);
}

// NOLINTEND(readability-identifier-naming)
