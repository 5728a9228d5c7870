#pragma once

#include <halay/error.h>
#include <halay/process_set.h>
#include <halay/settings.h>
#include <halay/store.h>
#include <halay/timeline.h>
#include <halay/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace halay {

class Engine;
class Fence;
struct JobConnection;
struct Operation;

/// One of several buffers that a CPU allreduce takes as if they lay end to end. The name and shape
/// are not compared between ranks, and must stay valid like the buffers.
struct Part {
  std::string_view name;  ///< For the timeline.
  std::span<const std::int64_t> shape;
  const void* input;
  void* output;
};

/// The memory of a grouped op's tensor after the first. The fields are those of a Request.
struct GroupBuffers {
  const void* input = nullptr;
  void* output = nullptr;
  std::function<void*(std::size_t bytes)> allocate{};
};

/// What a tensor sends to one member, and where it receives that member's. Either may be null if
/// the collective moves nothing that way. An allgather reads, and a reducescatter writes, only this
/// rank's own block. Only there may the input and the output overlap, and then they must be equal.
struct Block {
  const void* input = nullptr;
  void* output = nullptr;
};

/// One collective on plain, contiguous buffers, which must stay valid until it has finished.
struct Request {
  /// Pairs the op with the other ranks'. At most 4,096 bytes. If empty, ops pair in call order.
  std::string name{};
  Signature signature{};
  const void* input = nullptr;
  /// In an allreduce, a reduce or a broadcast it may equal `input`. It may not overlap it
  /// otherwise.
  void* output = nullptr;
  /// Instead of `output` where the result's size depends on other ranks, as in an allgather and an
  /// alltoall: returns room for it. Runs once, on any thread, and may not call Halay.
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
  /// Without an `input`, they are the op's buffers, and have the signature's elements in all. With
  /// one, they only tell the timeline what it holds.
  std::vector<Part> parts{};
  /// One for each of the signature's `group`.
  std::vector<GroupBuffers> group{};
  /// Alltoall: how many rows go to each member of the set. If empty, all get equally many.
  std::vector<std::int64_t> splits{};
  /// Another request follows at once, and this one should be negotiated together with it.
  bool more_follows = false;
  /// Instead of `input`, `output` and `group`: for one tensor after another, one for each member.
  std::vector<Block> blocks{};
  /// AlltoallBlocks: the elements of each member's input, and then those of each member's output.
  /// With a signature's `counts`, `blocks` may have several rows with one for each member. These
  /// are then the elements of each, the same on all ranks, and add up to those counts.
  std::vector<std::int64_t> block_counts{};
  /// A receive takes the oldest send of its peer that has the same tag.
  std::int64_t tag = 0;
  /// Unless 0, it replaces the settings' stall_shutdown_time for this op.
  std::chrono::milliseconds timeout{0};
  /// For CUDA buffers: Work::end_on_device() of another runtime's op, which this one has to follow.
  std::shared_ptr<Fence> follows{};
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

  /// What poll() would say, without driving the op on or freeing its name.
  bool is_complete() const;

  /// Blocks until the result is there, or throws the op's error. For CUDA buffers it makes
  /// `stream` wait for the result, and under NCCL does not wait for the device. If the device
  /// fails later, the next call throws.
  void wait(void* stream = nullptr);

  /// Blocks until poll() would give true, and returns what that would. With a `limit` it waits only
  /// about that long, and meanwhile the op does not time out.
  bool await(std::optional<std::chrono::milliseconds> limit = {});

  /// Calls `notify` once the op is complete, on any thread, even if nobody waits for it. It must be
  /// quick and may not call Halay. This Work must live until then.
  void on_complete(std::function<void()> notify);

  /// Null unless the op is complete and has work on a GPU.
  std::shared_ptr<Fence> end_on_device() const;

  const std::string& name() const;

  /// After wait(): the rows that came from each member, for one tensor after another (allgather,
  /// alltoall), the combined votes (barrier), or the sender (receive).
  std::span<const std::uint64_t> tally() const;

  /// After wait(): the ranks that had joined, and so did not submit the op.
  std::span<const int> absent() const;

 private:
  friend class Runtime;
  Work(std::shared_ptr<Engine> engine, Operation& operation);

  std::shared_ptr<Engine> engine_;
  Operation* operation_;  // The engine owns it.
};

/// Where this rank stands. Local ranks share a host; cross ranks share a local rank. In an elastic
/// job the local rank is the worker's slot, which may be above the local size.
struct Place {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  int cross_rank = 0;
  int cross_size = 1;
};

/// Which of MPI's processes make up the job. Only they take part, and they count from 0.
struct Members {
  /// Ranks in the communicator, in the order that they get here. By default all.
  std::vector<int> ranks{};
  /// What MPI_Comm_c2f() gives for a communicator of the application's. By default MPI_COMM_WORLD.
  std::optional<int> communicator{};

  bool operator==(const Members&) const = default;
};

struct JoinOptions {
  /// The GPU on which a rank that has yet to use one takes part in GPU ops. By default its local
  /// rank, modulo the visible GPUs.
  int device = -1;
};

/// Answers another rank's fetch(). It runs on a thread of the runtime, and may not call Halay.
using Source = std::function<std::string(std::string_view question)>;

/// The collectives of one job. Safe to call from any number of threads.
class Runtime {
 public:
  /// All ranks must construct it. Starts MPI if a launcher started the process and the application
  /// has not. Throws InvalidSetting on every rank if settings are bad or differ between ranks.
  Runtime();
  explicit Runtime(const Settings& settings);
  Runtime(const Members& members, const std::optional<Settings>& settings);
  /// Meets the other ranks through a store. If they are exactly the ranks of one MPI job, it then
  /// uses MPI. Otherwise it never calls MPI, and also works in the child of a fork. Throws Timeout,
  /// which names the missing ranks, and Aborted if the store fails or a rank cannot be reached.
  explicit Runtime(const Rendezvous& rendezvous, const std::optional<Settings>& settings = {});
  /// Over another transport than MPI, for Halay's own front ends and tests. Nothing shuts such a
  /// runtime down at the process's exit.
  Runtime(const Settings& settings, const JobConnection& job);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  /// Starts an op, which all members of its set must submit, in any order. Throws InvalidArgument,
  /// InvalidUsage for a name in use, or the error that stopped the runtime.
  Work submit(const Request& request);

  /// submit() and wait(), without waking the background thread.
  Work run(const Request& request);

  /// Throws InvalidArgument if submit() would refuse this request whatever its buffers.
  void check(const Request& request) const;

  /// Uses up the name that the next unnamed op of that set would get.
  std::string automatic_name(int process_set = 0);

  /// These three are described with the functions of the same names, below.
  int join(const JoinOptions& options = {});
  ProcessSet add_process_set(std::vector<int> ranks);
  bool remove_process_set(const ProcessSet& set);

  /// A runtime for only these ranks, which count from 0 there in this order. Only they call it, and
  /// ranks that share several subgroups make those in the same order. It shares this runtime's
  /// connections and timeline, but negotiates, fails and shuts down by itself. It has no process
  /// sets or subgroups, and its messages name ranks as they count here. Throws InvalidArgument for
  /// a bad list, Mismatch if the lists differ, and Timeout if a member has not come after
  /// `timeout`.
  std::unique_ptr<Runtime> subgroup(const std::vector<int>& ranks,
                                    std::chrono::milliseconds timeout);

  /// While `source` lives, it answers fetch() under that name, whatever this rank is doing: also in
  /// join(), and while it waits in shutdown(). It replaces an earlier one. Involves no other rank.
  void expose(const std::string& name, std::weak_ptr<const Source> source);

  /// The answers of these other ranks' sources, in their order. Only this rank calls it. Throws
  /// InvalidUsage if a rank has no such source or that has thrown, Timeout if a rank stays silent,
  /// or the error that stopped the runtime.
  std::vector<std::string> fetch(std::span<const int> ranks, const std::string& name,
                                 std::string_view question);

  /// See halay/timeline.h.
  void start_timeline(const std::string& path, const TimelineOptions& options = {});
  void stop_timeline();

  /// The set with that id. Throws InvalidArgument if there is none.
  ProcessSet process_set(int id) const;

  /// How many joins have ended. No op that was submitted before one is still waiting for a rank.
  std::uint64_t joins() const;

  /// Lets submitted ops finish, then waits, however slow they are, until all have shut down. Ops
  /// that other ranks start meanwhile fail with RankLeft. After a Timeout or Aborted it gives up on
  /// ranks that have not got that error within 10 s. It frees the threads, shared memory and GPU
  /// buffers. Also runs at a clean exit.
  void shutdown();

  /// The first half of shutdown(), which does not wait.
  void leave();

  /// Calls `action` once all other ranks have been waiting for this one in shutdown() for 2 s, with
  /// no op left but receives. It runs on any thread, must be quick and may not call Halay.
  void when_deserted(std::function<void()> action);

  /// Makes every pending and later op fail with Aborted, on all ranks.
  void abort();

  /// False once shutdown() has begun.
  bool running() const;

  const Place& place() const;
  bool is_homogeneous() const;
  const Settings& settings() const;

  /// The hardware threads that this rank had at the start. One that it shares counts in part.
  double cores() const;

  /// What carries messages: "mpi", "ucx", "socket" or, without any launcher, "threads".
  std::string_view transport() const;

  /// What reduces CPU buffers: "shm", the transport, both as in "shm+mpi" or, in a world of one,
  /// "local".
  std::string_view cpu_backend() const;

  /// What moves CUDA buffers: "nccl" or "host". Empty until the first such op has run.
  std::string_view gpu_backend() const;

  /// Logs a warning at this runtime's log level.
  void warn(const std::string& message) const;

 private:
  friend class Instances;
  explicit Runtime(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  static Work run_on(const std::shared_ptr<Engine>& engine, const Request& request);
  void start_timeline_of_settings();
  void finish_start();

  std::shared_ptr<Engine> engine_;
};

/// Starts the process-wide runtime, unless it is running. All ranks must call it. An application
/// that starts MPI itself must ask for MPI_THREAD_MULTIPLE, and finalizes MPI itself. Under
/// torchrun, the ranks meet through its store instead, which needs halay::torch.
void init();
void init(const Settings& settings);

/// The same for `members` alone, who must all list the same ranks. Throws InvalidArgument for a bad
/// list or one without the caller, Mismatch if the lists differ, and InvalidUsage if it is running
/// among other members.
void init_among(const Members& members, const std::optional<Settings>& settings = {});

/// Runtime::shutdown() of the process-wide runtime. Optional; init() may follow.
void shutdown();

bool is_initialized();

/// The process-wide runtime. It and the queries throw InvalidUsage unless it is running.
Runtime& runtime();
int rank();
int size();
int local_rank();
int local_size();
int cross_rank();
int cross_size();

/// Whether all hosts have equally many ranks.
bool is_homogeneous();

/// Returns once every member has called it.
struct BarrierOptions {
  std::string name{};
  ProcessSet process_set{};
};
void barrier(const BarrierOptions& options = {});

/// Says that this rank has run out of data, and waits until all ranks have, however slow they are.
/// Meanwhile it stands in for itself in the ops of all its sets: it gives a reduction's identity,
/// and no rows. Returns the rank that joined last. Throws RankLeft if one has shut down instead.
int join(const JoinOptions& options = {});

/// Makes a set of these ranks. All ranks of the job must call it, also those outside the set, and
/// make their calls of this and the next function in the same order. Throws Mismatch if their lists
/// differ, and InvalidArgument for a bad list or for ranks that are a set already.
ProcessSet add_process_set(std::vector<int> ranks);

/// Frees a set. Ops that all its members have submitted finish, and the others fail. All ranks of
/// the job must call it. False, at once, for the global set and for one that is gone already.
bool remove_process_set(const ProcessSet& set);

/// Whether this build takes CUDA buffers, and whether it has the NCCL back end for them.
bool cuda_built();
bool nccl_built();

/// As ncclGetVersion gives it, or 0 without that back end.
int nccl_version();

}  // namespace halay
