#pragma once

// Collectives on tensors. All members of the process set must make each call, in any order if the
// ops have names and in the same order if not. Each throws InvalidArgument for a tensor or option
// that this rank can tell is wrong. Errors that involve other ranks, such as Mismatch, come from
// the blocking forms and from synchronize(). New tensors are contiguous; the forms that end in "_"
// work in place.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <halay/runtime.h>

#include <bit>
#include <cstring>

namespace halay {

struct PowerSgdOptions {
  int warm_up_steps = 10;  ///< So many steps send the exact gradients first.

  bool operator==(const PowerSgdOptions&) const = default;
};

/// How tensors are made smaller for their journey.
struct Compression {
  /// Fp16 and Bf16 send float32 and float64 tensors as that type, without scaling. Others stay as
  /// they are.
  enum Kind : std::uint8_t { None, Fp16, Bf16, LowRank };

  constexpr Compression(Kind kind = None) : kind(kind) {}  // NOLINT(google-explicit-constructor)

  /// For a distributed optimizer: sends each large gradient as two factors of that rank, and keeps
  /// what they miss for the next step.
  static constexpr Compression power_sgd(int rank, const PowerSgdOptions& options = {}) {
    Compression compression(LowRank);
    compression.rank = rank;
    compression.options = options;
    return compression;
  }

  bool operator==(const Compression&) const = default;

  Kind kind;
  int rank = 0;
  PowerSgdOptions options{};
};

struct AllreduceOptions {
  std::string name{};
  ReduceOp op = Average;
  double prescale = 1;   ///< Multiplies each rank's values before the reduction.
  double postscale = 1;  ///< Multiplies the result.
  Compression compression = Compression::None;
  ProcessSet process_set{};
};

using ReducescatterOptions = AllreduceOptions;

struct SparseAllreduceOptions {
  std::string name{};
  ReduceOp op = Average;  ///< Or Sum.
  ProcessSet process_set{};
};

struct BroadcastOptions {
  std::string name{};
  ProcessSet process_set{};
};

struct AllgatherOptions {
  std::string name{};
  ProcessSet process_set{};
};

struct AlltoallOptions {
  std::string name{};
  /// How many rows go to each member, in their order. If empty, all get equally many.
  std::vector<std::int64_t> splits{};
  ProcessSet process_set{};
};

struct MessageOptions {
  /// A receive takes the oldest send of its peer that has the same tag.
  std::int64_t tag = 0;
};

struct AlltoallResult {
  at::Tensor output;
  std::vector<std::int64_t> received_splits;  ///< How many of its rows came from each member.
};

/// An op in flight. Until synchronize(), its tensor must not be written and, for an in-place op,
/// not be read. Copies refer to the same op, and dropping them all does not cancel it.
class Handle {
 public:
  struct State;
  Handle() = default;
  explicit Handle(std::shared_ptr<State> state) : state_(std::move(state)) {}

  const std::shared_ptr<State>& state() const { return state_; }

 private:
  std::shared_ptr<State> state_;
};

/// True if synchronize() would not block.
bool poll(const Handle& handle);

/// Waits for the op and returns its result, or throws its error. On a GPU it orders the current
/// stream after the result and does not wait for the device. May be called again.
at::Tensor synchronize(const Handle& handle);

/// A Handle whose result is put together from what the op brought.
template <typename Result>
struct HandleOf {
  Handle op{};
  std::function<Result(const Handle&)> collect{};
};
using GroupHandle = HandleOf<std::vector<at::Tensor>>;

template <typename Result>
bool poll(const HandleOf<Result>& handle) {
  return poll(handle.op);
}

template <typename Result>
Result synchronize(const HandleOf<Result>& handle) {
  synchronize(handle.op);
  return handle.collect(handle.op);
}

/// Combines the tensors of all ranks, which all get the same bits. Sum and Average have gradients.
at::Tensor allreduce(const at::Tensor& tensor, const AllreduceOptions& options = {});
at::Tensor allreduce_(const at::Tensor& tensor, const AllreduceOptions& options = {});
Handle allreduce_async(const at::Tensor& tensor, const AllreduceOptions& options = {});
Handle allreduce_async_(const at::Tensor& tensor, const AllreduceOptions& options = {});

/// Gives every rank the root's values. All ranks pass a tensor of the same shape and dtype. The
/// root is a rank of the job, also in a process set.
at::Tensor broadcast(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
at::Tensor broadcast_(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
Handle broadcast_async(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});
Handle broadcast_async_(const at::Tensor& tensor, int root, const BroadcastOptions& options = {});

namespace detail {
template <typename T>
concept Number = std::is_arithmetic_v<T> && sizeof(T) <= sizeof(double);

template <Number T>
at::Tensor tensor_of_number(T number) {
  constexpr std::array kSigned{at::kChar, at::kShort, at::kInt, at::kLong};
  constexpr std::array kUnsigned{at::kByte, at::kUInt16, at::kUInt32, at::kUInt64};
  at::ScalarType type = (std::is_signed_v<T> ? kSigned : kUnsigned)[std::countr_zero(sizeof(T))];
  if (std::is_floating_point_v<T>) type = sizeof(T) == sizeof(float) ? at::kFloat : at::kDouble;
  if (std::is_same_v<T, bool>) type = at::kBool;
  at::Tensor tensor = at::empty({}, at::dtype(type));
  std::memcpy(tensor.mutable_data_ptr(), &number, sizeof(T));
  return tensor;
}

template <Number T>
T number_held_by(const at::Tensor& tensor) {
  T number;
  std::memcpy(&number, tensor.const_data_ptr(), sizeof(T));
  return number;
}
}  // namespace detail

/// The same two for a plain number, which travels as a scalar tensor of its type. So the Average of
/// integers is rounded like that of a tensor of them.
template <detail::Number T>
[[nodiscard]] T allreduce(T number, const AllreduceOptions& options = {}) {
  return detail::number_held_by<T>(allreduce_(detail::tensor_of_number(number), options));
}

template <detail::Number T>
[[nodiscard]] T broadcast(T number, int root, const BroadcastOptions& options = {}) {
  return detail::number_held_by<T>(broadcast_(detail::tensor_of_number(number), root, options));
}

/// Joins the tensors of all ranks, in rank order, along the first dimension, which may differ.
at::Tensor allgather(const at::Tensor& tensor, const AllgatherOptions& options = {});
Handle allgather_async(const at::Tensor& tensor, const AllgatherOptions& options = {});

/// Sends consecutive rows to each rank, and joins those that arrive, in rank order.
AlltoallResult alltoall(const at::Tensor& tensor, const AlltoallOptions& options = {});
HandleOf<AlltoallResult> alltoall_async(const at::Tensor& tensor,
                                        const AlltoallOptions& options = {});

/// This rank's rows of what allreduce would give; see scattered_rows(). It has no Adasum.
at::Tensor reducescatter(const at::Tensor& tensor, const ReducescatterOptions& options = {});
Handle reducescatter_async(const at::Tensor& tensor, const ReducescatterOptions& options = {});

/// Several tensors on one device as one op, which is negotiated once and fails as a whole.
std::vector<at::Tensor> grouped_allreduce(at::TensorList tensors,
                                          const AllreduceOptions& options = {});
std::vector<at::Tensor> grouped_allreduce_(at::TensorList tensors,
                                           const AllreduceOptions& options = {});
GroupHandle grouped_allreduce_async(at::TensorList tensors, const AllreduceOptions& options = {});
GroupHandle grouped_allreduce_async_(at::TensorList tensors, const AllreduceOptions& options = {});
std::vector<at::Tensor> grouped_allgather(at::TensorList tensors,
                                          const AllgatherOptions& options = {});
GroupHandle grouped_allgather_async(at::TensorList tensors, const AllgatherOptions& options = {});
std::vector<at::Tensor> grouped_reducescatter(at::TensorList tensors,
                                              const ReducescatterOptions& options = {});
GroupHandle grouped_reducescatter_async(at::TensorList tensors,
                                        const ReducescatterOptions& options = {});

/// For sparse COO tensors. The result has the entries of all ranks, and is not coalesced.
at::Tensor sparse_allreduce(const at::Tensor& tensor, const SparseAllreduceOptions& options = {});
HandleOf<at::Tensor> sparse_allreduce_async(const at::Tensor& tensor,
                                            const SparseAllreduceOptions& options = {});

/// Only the two ranks take part. A send waits for a receive into a tensor of the same shape and
/// dtype. Neither has a gradient.
void send(const at::Tensor& tensor, int to, const MessageOptions& options = {});
Handle send_async(const at::Tensor& tensor, int to, const MessageOptions& options = {});

/// Fills `tensor`, and gives the rank that has sent it.
int receive(const at::Tensor& tensor, int from = kAnyRank, const MessageOptions& options = {});
HandleOf<int> receive_async(const at::Tensor& tensor, int from = kAnyRank,
                            const MessageOptions& options = {});

/// This rank's GPU, which it also makes the calling thread's current one, or else the CPU. Warns
/// once if the machine has GPUs that this LibTorch cannot use.
at::Device device();

}  // namespace halay
