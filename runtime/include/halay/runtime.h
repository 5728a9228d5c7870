#pragma once

#include <halay/error.h>
#include <halay/settings.h>
#include <halay/types.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace halay {

class Engine;
struct Operation;

/// One of several buffers that a CPU allreduce takes as if they lay end to end. The name and shape
/// are not compared between ranks, and must stay valid like the buffers.
struct Part {
  std::string_view name;  ///< For the timeline.
  std::span<const std::int64_t> shape;
  const void* input;
  void* output;
};

/// One collective on plain, contiguous buffers, which must stay valid until it has finished.
struct Request {
  /// Pairs the op with the other ranks'. At most 4,096 bytes. If empty, ops pair in call order.
  std::string name{};
  Signature signature{};
  const void* input = nullptr;
  /// May equal `input`, but not overlap it otherwise. Allgather uses `allocate` instead.
  void* output = nullptr;
  /// Allgather: returns room for the result. Runs once, on any thread, and may not call Halay.
  std::function<void*(std::size_t bytes)> allocate{};
  /// Barrier: words that the negotiation combines with OR. All ranks must give equally many.
  std::vector<std::uint64_t> votes{};
  /// The other ranks may have no reason to submit it yet, so it cannot stall before wait().
  bool speculative = false;
  /// For CUDA buffers: their GPU, and the cudaStream_t on which they become ready.
  int device_index = 0;
  void* stream = nullptr;
  /// Held until the buffers are no longer in use, also if the Work is dropped.
  std::shared_ptr<void> owner{};
  /// If there are any, they replace `input` and `output`, and have the signature's elements in all.
  std::vector<Part> parts{};
};

/// An op in flight. Dropping it does not cancel the op. Its name is in use until the op has
/// finished and the caller knows: by wait(), by a poll() that gave true, or by dropping this.
class Work {
 public:
  Work(Work&& other) noexcept
      : engine_(std::move(other.engine_)), operation_(std::exchange(other.operation_, nullptr)) {}
  Work& operator=(Work&& other) noexcept;
  ~Work();

  /// True if wait() would not block. Never blocks, and does not throw the op's error.
  bool poll();

  /// Blocks until the result is there, or throws the op's error. For CUDA buffers it makes
  /// `stream` wait for the result, and under NCCL does not wait for the device. If the device
  /// fails later, the next call throws.
  void wait(void* stream = nullptr);

  const std::string& name() const;

  /// After wait(): each rank's first dimension (allgather), or the combined votes (barrier).
  std::span<const std::uint64_t> tally() const;

 private:
  friend class Runtime;
  Work(std::shared_ptr<Engine> engine, Operation& operation);

  std::shared_ptr<Engine> engine_;
  Operation* operation_;  // The engine owns it.
};

/// Where this rank stands. Local ranks share a host; cross ranks share a local rank.
struct Place {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
};

/// The collectives of one job. Safe to call from any number of threads.
class Runtime {
 public:
  /// All ranks must construct it. Starts MPI if a launcher started the process and the application
  /// has not. Throws InvalidSetting on every rank if settings are bad or differ between ranks.
  Runtime();
  explicit Runtime(const Settings& settings);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Starts an op, which all ranks must submit, in any order. Throws InvalidArgument, InvalidUsage
  /// for a name in use, or the error that stopped the runtime.
  Work submit(const Request& request);

  /// submit() and wait(), without waking the background thread.
  Work run(const Request& request);

  /// Throws InvalidArgument if submit() would refuse this name and signature.
  void check(const std::string& name, const Signature& signature) const;

  /// Uses up the name that the next unnamed op would get.
  std::string automatic_name();

  /// Lets submitted ops finish, then waits, without a limit, until every rank has shut down. Ops
  /// that other ranks start meanwhile fail with RankLeft. After a Timeout or Aborted it gives up on
  /// ranks that have not got that error within 10 s. Also runs at a clean exit.
  void shutdown();

  /// False once shutdown() has begun.
  bool running() const;

  const Place& place() const;
  const Settings& settings() const;

  /// The hardware threads that this rank had at the start. One that it shares counts in part.
  double cores() const;

  /// What reduces CPU buffers: "shm", "mpi", "shm+mpi" or, in a world of one, "local".
  std::string_view cpu_backend() const;

  /// What moves CUDA buffers: "nccl" or "host". Empty until the first such op has run.
  std::string_view gpu_backend() const;

  /// Logs a warning at this runtime's log level.
  void warn(const std::string& message) const;

 private:
  std::shared_ptr<Engine> engine_;
};

/// Starts the process-wide runtime, unless it is running. All ranks must call it. An application
/// that starts MPI itself must ask for MPI_THREAD_MULTIPLE, and finalizes MPI itself.
void init();
void init(const Settings& settings);

/// Runtime::shutdown() of the process-wide runtime. Optional; init() may follow.
void shutdown();

bool is_initialized();

/// The process-wide runtime. It and the six queries throw InvalidUsage unless it is running.
Runtime& runtime();
int rank();
int size();
int local_rank();
int local_size();
int cross_rank();
int cross_size();

/// Returns once every rank has called it.
struct BarrierOptions {
  std::string name{};
};
void barrier(const BarrierOptions& options = {});

/// Whether this build takes CUDA buffers, and whether it has the NCCL back end for them.
bool cuda_built();
bool nccl_built();

}  // namespace halay
