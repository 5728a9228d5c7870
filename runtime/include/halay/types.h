#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace halay {

enum class Collective : std::uint8_t {
  Allreduce,
  Broadcast,
  Allgather,
  Barrier,
  Alltoall,
  Reducescatter,
  BroadcastObject,  ///< A broadcast whose first dimension only the root knows. Others give no rows.
  Reduce,           ///< An allreduce whose result only the root gets.
  // These five read and write a Block for each member, and all sizes are given in advance.
  AllgatherBlocks,
  AlltoallBlocks,
  ReducescatterBlocks,
  Gather,
  Scatter,
  // These two involve only one other rank.
  Send,
  Receive,
  Join,
};

/// For a receive that takes a message from whichever rank.
inline constexpr int kAnyRank = -1;

/// Up to Product, the numbers are Horovod's, and the values of the custom ops' `op` argument.
enum class ReduceOp : std::uint8_t {
  Average = 0,
  Sum = 1,
  Adasum = 2,
  Min = 3,
  Max = 4,
  Product = 5,
  BitAnd,
  BitOr,
  BitXor,
};

inline constexpr ReduceOp Average = ReduceOp::Average;
inline constexpr ReduceOp Sum = ReduceOp::Sum;
inline constexpr ReduceOp Adasum = ReduceOp::Adasum;
inline constexpr ReduceOp Min = ReduceOp::Min;
inline constexpr ReduceOp Max = ReduceOp::Max;
inline constexpr ReduceOp Product = ReduceOp::Product;

enum class DataType : std::uint8_t {
  Float16,
  BFloat16,
  Float32,
  Float64,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Bool,
  Complex32,  ///< Two float16 values.
  Complex64,
  Complex128,
};

enum class DeviceKind : std::uint8_t { Cpu, Cuda };

struct TensorType {
  DataType dtype = DataType::Float32;
  std::vector<std::int64_t> shape{};

  bool operator==(const TensorType&) const = default;
};

/// Where a program made a call. Messages and the timeline show that instead of the op's name.
struct Origin {
  std::string place{};  ///< Such as "train.py:12". Empty if unknown.
  int rank = -1;        ///< Of the job. The runtime fills it in.

  /// Ranks may make one call in different places.
  bool operator==(const Origin& /*other*/) const { return true; }
};

/// What all ranks must agree on for one op. It serves for validation, as the cached description of
/// a name and, less the shape, as the key that decides what may be fused.
struct Signature {
  Collective collective = Collective::Allreduce;
  DataType dtype = DataType::Float32;
  /// Of the input. Ranks of an allgather or an alltoall may differ in the first dimension. With
  /// blocks it is that of one block, unless there are `counts`.
  std::vector<std::int64_t> shape{};
  ReduceOp op = ReduceOp::Average;  ///< Reductions give postscale * op(prescale * input).
  double prescale = 1;
  double postscale = 1;
  int root = 0;  ///< Or the peer. A rank of the job, also in a process set.
  DeviceKind device = DeviceKind::Cpu;
  int process_set = 0;  ///< The id of the ranks that take part. 0 is the whole job.
  /// A grouped op's tensors after the first. They are agreed on together, and fail together.
  std::vector<TensorType> group{};
  /// It shares a batch with no other op, so its calls of the back end never depend on timing.
  bool unfused = false;
  /// If the blocks of an allgather or a reducescatter differ: the elements of each member's.
  std::vector<std::int64_t> counts{};
  /// The names of the tensors' types that have no DataType, and travel as another.
  std::string stands_for{};
  Origin origin{};

  bool operator==(const Signature&) const = default;
};

/// The bytes of one element.
std::size_t size_of(DataType dtype);

/// How many of a reducescatter's `rows` go to `rank` of `size`. The first ranks take the remainder.
inline std::int64_t scattered_rows(std::int64_t rows, int rank, int size) {
  return rows / size + (rank < rows % size ? 1 : 0);
}

std::string_view name_of(Collective collective);
std::string_view name_of(ReduceOp op);
std::string_view name_of(DataType dtype);
std::string_view name_of(DeviceKind device);

/// How messages refer to an op: `allreduce "fc1.weight"`, with its process set unless that is 0.
std::string format_op(Collective collective, std::string_view name, int process_set);

}  // namespace halay
