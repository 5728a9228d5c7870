#pragma once

#include <map>
#include <mutex>

#include "runtime/backends/gpu/gpu.h"
#include "runtime/engine/operation_table.h"

namespace halay {

/// What callers have submitted and the driver has yet to take. It owns the ops, names those without
/// a name, and refuses more once the runtime has failed or shut down. Thread-safe.
class SubmissionQueue {
 public:
  /// A caller that finds this much queued wakes the background thread at once.
  static constexpr std::size_t kEagerBytes = std::size_t{1} << 20;

  struct Submitted {
    Operation& operation;
    bool is_backlog;  ///< It found kEagerBytes queued.
  };

  /// `gpu` is null in a build without CUDA, and must be valid until release().
  SubmissionQueue(Gpu* gpu, const timeline::Recorder& recorder, int rank_in_job)
      : recorder_(recorder), rank_in_job_(rank_in_job), gpu_(gpu) {}

  /// The request must have been checked.
  Submitted push(const Request& request, const Group& members, Fetch* fetch = nullptr);

  /// Trades the queue for an empty list, so both keep their room.
  void take(Operations& empty);
  bool has_ops() const { return has_ops_; }

  /// Ops that have been submitted, or made as stand-ins, and have not retired.
  std::size_t unfinished() const { return unfinished_; }
  void count_stand_ins(std::size_t count) { unfinished_ += count; }
  void count_retired(std::size_t count) { unfinished_ -= count; }

  std::string automatic_name(int set);
  void forget_set(int id);

  /// While this is on, ops are refused. See elastic::skip_call().
  void set_skipping(bool is_skipping) { is_skipping_ = is_skipping; }

  void end_join();
  std::uint64_t joins() const { return joins_; }

  void bind_gpu(int device_index);
  std::string_view gpu_backend() const;

  /// Only the first failure counts. `spoiled` ops throw it from now on.
  void fail(const Error& error, const Operations& spoiled);

  std::optional<Error> failure() const;

  /// Throws the failure, or InvalidUsage after close().
  void check_open();

  void note_failure_seen() { failure_seen_ = true; }
  bool has_application_seen_failure() const { return failure_seen_; }

  void close();
  bool is_open() const { return is_open_; }

  /// Once the driver has stopped: lets go of the GPU, and frees the ops that nobody holds.
  void release();

 private:
  void check_open_locked();
  std::string next_name(int set);
  Operation& claim(const Request& request);
  std::shared_ptr<Fence> mark_ready(const Request& request);

  const timeline::Recorder& recorder_;
  const int rank_in_job_;

  mutable std::mutex mutex_;  // Guards the members down to the blank line.
  Gpu* gpu_;
  Operations queue_;
  std::size_t queued_bytes_ = 0;
  OperationTable operations_;
  std::map<int, std::uint64_t> unnamed_;  // By set: the ops since the last join.
  std::uint64_t paired_ = 0;              // Sends and receives, which do not count there.
  bool joining_ = false;
  std::optional<Error> failure_;

  // Sequentially consistent, like the Driver's flags.
  std::atomic<bool> is_open_ = true;
  std::atomic<bool> is_skipping_ = false;
  std::atomic<bool> has_ops_ = false;
  std::atomic<bool> failure_seen_ = false;
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<std::uint64_t> joins_ = 0;
};

/// Throws InvalidArgument. A negative id is that of a set that has been removed.
[[noreturn]] void throw_no_such_set(int id);

}  // namespace halay
