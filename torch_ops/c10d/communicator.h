#pragma once

#include "torch_ops/c10d/work.h"

namespace halay::dist {

/// A process group's runtime, and the order among its calls. Thread-safe.
class Communicator {
 public:
  using Timeout = std::chrono::milliseconds;
  using Result = c10::intrusive_ptr<c10d::Work>;

  /// One call of the back end.
  struct Call {
    Collective collective;
    CallKind kind;
    at::TensorList inputs{}, outputs{};  ///< All of the caller's tensors that it reads and writes.
    Timeout timeout{-1};                 ///< If negative, the group's.
    bool is_async = true;
  };

  /// A group of all of the runtime's ranks.
  Communicator(std::shared_ptr<Runtime> job, Timeout timeout);
  /// A group of these ranks of the job of `parent`.
  Communicator(const Communicator& parent, std::vector<int> ranks, Timeout timeout);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { shutdown(); }

  int rank() const { return runtime_->place().rank; }
  int size() const { return runtime_->place().size; }
  int in_job(int rank) const { return ranks_.empty() ? rank : ranks_.at(rank); }

  Timeout timeout() const { return timeout_; }
  void set_timeout(Timeout timeout) { timeout_ = timeout; }
  std::uint64_t calls() const { return calls_; }

  /// Starts a call, whose buffers `fill` describes.
  Result launch(const Call& call, c10::function_ref<void(Operands&)> fill);

  Result launch_sparse_allreduce(const Call& call, const c10d::ReduceOp& op);

  /// The calls between these two share the Work that the second returns.
  void start_coalescing();
  Result end_coalescing();

  void abort();
  void shutdown();

  /// abort() in two steps, between which the other ranks can finish their ops. The second is only
  /// for a first that returns true, which it does unless the group has ended already. If
  /// this rank has no collective pending, the abort comes a moment later, and only if it is needed.
  bool leave();
  void abort_after_leaving();

 private:
  using Submit = c10::function_ref<Op::Parts(Operands&)>;

  Result run(const Call& call, Submit submit);
  void let_others_exit();
  void await_hooks();
  Ops await_conflicts(const Call& call, const Extents& extents);

  std::shared_ptr<Runtime> job_, runtime_;
  std::vector<int> ranks_;  // Of the job. Empty for all.
  const int process_;
  std::atomic<Timeout> timeout_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<int> gpu_ = -1;  // Once it has used one.
  std::atomic<bool> is_shut_down_ = false;
  const std::shared_ptr<std::atomic<bool>> is_deserted_ = std::make_shared<std::atomic<bool>>();
  const std::shared_ptr<HookOrder> hook_order_ = std::make_shared<HookOrder>();

  std::mutex mutex_;  // Guards the next.
  std::optional<CallWork::Parts> coalesced_;
};

}  // namespace halay::dist
