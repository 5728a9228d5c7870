#pragma once

// Collectives on tensors. All ranks must make each call, in any order if the ops have names and in
// the same order if not. Each throws InvalidArgument for a tensor or option that this rank can tell
// is wrong. Errors that involve other ranks, such as Mismatch, come from the blocking forms and
// from synchronize(). New tensors are contiguous; the forms that end in "_" work in place.

#include <ATen/core/Tensor.h>
#include <halay/runtime.h>

namespace halay {

struct AllreduceOptions {
  std::string name{};
  ReduceOp op = Average;
  double prescale = 1;   ///< Multiplies each rank's values before the reduction.
  double postscale = 1;  ///< Multiplies the result.
};

struct BroadcastOptions {
  std::string name{};
};

struct AllgatherOptions {
  std::string name{};
};

/// An op in flight. Until synchronize(), its tensor must not be written and, for an in-place op,
/// not be read. Copies refer to the same op, and dropping them all does not cancel it.
class Handle {
 public:
  struct State;
  Handle() = default;
  explicit Handle(std::shared_ptr<State> state) : state_(std::move(state)) {}

 private:
  friend bool poll(const Handle& handle);
  friend at::Tensor synchronize(const Handle& handle);
  std::shared_ptr<State> state_;
};

/// True if synchronize() would not block.
bool poll(const Handle& handle);

/// Waits for the op and returns its result, or throws its error. On a GPU it orders the current
/// stream after the result and does not wait for the device. May be called again.
at::Tensor synchronize(const Handle& handle);

/// Combines the tensors of all ranks, which all get the same bits. Sum and Average have gradients.
at::Tensor allreduce(const at::Tensor& tensor, const AllreduceOptions& options = {});
at::Tensor allreduce_(const at::Tensor& tensor, const AllreduceOptions& options = {});
Handle allreduce_async(const at::Tensor& tensor, const AllreduceOptions& options = {});
Handle allreduce_async_(const at::Tensor& tensor, const AllreduceOptions& options = {});

/// Gives every rank the root's values. All ranks pass a tensor of the same shape and dtype.
at::Tensor broadcast(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
at::Tensor broadcast_(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
Handle broadcast_async(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
Handle broadcast_async_(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});

/// Joins the tensors of all ranks, in rank order, along the first dimension, which may differ.
at::Tensor allgather(const at::Tensor& tensor, const AllgatherOptions& options = {});
Handle allgather_async(const at::Tensor& tensor, const AllgatherOptions& options = {});

/// This rank's GPU, which it also makes the calling thread's current one, or else the CPU. Warns
/// once if the machine has GPUs that this LibTorch cannot use.
at::Device device();

}  // namespace halay
