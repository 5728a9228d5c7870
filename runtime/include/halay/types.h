#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace halay {

enum class Collective : std::uint8_t { Allreduce, Broadcast, Allgather, Barrier };

/// The numbers are Horovod's, and the values of the custom ops' `op` argument.
enum class ReduceOp : std::uint8_t { Average = 0, Sum = 1, Min = 3, Max = 4, Product = 5 };

inline constexpr ReduceOp Average = ReduceOp::Average;
inline constexpr ReduceOp Sum = ReduceOp::Sum;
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

/// What all ranks must agree on for one op. It serves for validation, as the cached description of
/// a name and, less the shape, as the key that decides what may be fused.
struct Signature {
  Collective collective = Collective::Allreduce;
  DataType dtype = DataType::Float32;
  std::vector<std::int64_t> shape{};  ///< Ranks of an allgather may differ in the first dimension.
  ReduceOp op = ReduceOp::Average;    ///< Allreduce: postscale * op(prescale * input).
  double prescale = 1;
  double postscale = 1;
  int root = 0;  ///< Broadcast.
  DeviceKind device = DeviceKind::Cpu;
  int process_set = 0;  ///< The ranks that take part. The only set is 0, the whole world.

  bool operator==(const Signature&) const = default;
};

/// The bytes of one element.
std::size_t size_of(DataType dtype);

std::string_view name_of(Collective collective);
std::string_view name_of(ReduceOp op);
std::string_view name_of(DataType dtype);
std::string_view name_of(DeviceKind device);

}  // namespace halay
