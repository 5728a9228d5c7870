#pragma once

// One element of the reductions that have no vector kernel. CPUs and GPUs share this source.

#include <cstdint>
#include <type_traits>

#include "runtime/core/reduction.h"

#ifdef __CUDACC__
#define HALAY_HOST_DEVICE __host__ __device__
#else
#define HALAY_HOST_DEVICE
#endif

namespace halay::exact {

__extension__ using Wide = __int128;
__extension__ using UnsignedWide = unsigned __int128;

template <typename T>
struct Complex {
  T real;
  T imaginary;
};

/// Toward zero. The bound is far outside every dtype, and keeps the conversion defined.
HALAY_HOST_DEVICE inline Wide truncate(double value) {
  constexpr double kBound = 0x1p100;
  if (value > kBound) value = kBound;
  if (value < -kBound) value = -kBound;
  return static_cast<Wide>(value);
}

/// `input(i)` is rank i's value. A factor other than 1 is applied in float64 and truncated. The
/// sum is 128 bits wide, so an Average is exact; a result that does not fit wraps around.
template <typename T, typename Input>
HALAY_HOST_DEVICE T reduce_integer(const Reduction& r, int ranks, Input input) {
  Wide total = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const T given = input(rank);
    const Wide value = r.prescale == 1 ? static_cast<Wide>(given)
                                       : truncate(static_cast<double>(given) * r.prescale);
    if (r.op == ReduceOp::Sum) {
      total += value;
    } else if (rank == 0 || (r.op == ReduceOp::Min && value < total) ||
               (r.op == ReduceOp::Max && value > total)) {
      total = value;
    } else if (r.op == ReduceOp::Product) {
      total =
          static_cast<Wide>(static_cast<UnsignedWide>(total) * static_cast<UnsignedWide>(value));
    } else if (r.op == ReduceOp::BitAnd) {
      total &= value;
    } else if (r.op == ReduceOp::BitOr) {
      total |= value;
    } else if (r.op == ReduceOp::BitXor) {
      total ^= value;
    }
  }
  if (r.postscale == 1) return static_cast<T>(total / r.divisor);
  return static_cast<T>(truncate(static_cast<double>(total) * r.postscale / r.divisor));
}

template <typename T, typename Input>
HALAY_HOST_DEVICE Complex<T> multiply_complex(const Reduction& r, int ranks, Input input) {
  const auto scaled = [](Complex<T> z, double factor) {
    return Complex<T>{z.real * static_cast<T>(factor), z.imaginary * static_cast<T>(factor)};
  };
  Complex<T> total = scaled(input(0), r.prescale);
  for (int rank = 1; rank < ranks; ++rank) {
    const Complex<T> z = scaled(input(rank), r.prescale);
    total = {total.real * z.real - total.imaginary * z.imaginary,
             total.real * z.imaginary + total.imaginary * z.real};
  }
  return scaled(total, r.postscale);
}

template <typename T, typename Input>
HALAY_HOST_DEVICE T reduce(const Reduction& r, int ranks, Input input) {
  if constexpr (std::is_integral_v<T>) {
    return reduce_integer<T>(r, ranks, input);
  } else {
    return multiply_complex<decltype(T::real)>(r, ranks, input);
  }
}

/// Calls `visit` with a value of the C++ type of an integer or complex `dtype`.
template <typename Visit>
void with_type(DataType dtype, Visit visit) {
  switch (dtype) {
    case DataType::Int8: return visit(std::int8_t{});
    case DataType::Int16: return visit(std::int16_t{});
    case DataType::Int32: return visit(std::int32_t{});
    case DataType::Int64: return visit(std::int64_t{});
    case DataType::UInt8: return visit(std::uint8_t{});
    case DataType::UInt16: return visit(std::uint16_t{});
    case DataType::UInt32: return visit(std::uint32_t{});
    case DataType::UInt64: return visit(std::uint64_t{});
    case DataType::Complex64: return visit(Complex<float>{});
    case DataType::Complex128: return visit(Complex<double>{});
    default: __builtin_trap();
  }
}

}  // namespace halay::exact
