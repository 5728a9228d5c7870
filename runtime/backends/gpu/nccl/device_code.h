#pragma once

// The indexing and arithmetic of the CUDA kernels, as functions that also run on the host.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "runtime/backends/reduce/exact.h"

namespace halay::cuda {

/// Tensors start at multiples of this in the fusion buffer, and a thread moves this much at once.
inline constexpr std::size_t kUnitBytes = 16;
inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kUnitsPerThread = 4;
/// What one block copies.
inline constexpr std::size_t kTileBytes = kUnitBytes * kThreadsPerBlock * kUnitsPerThread;

struct Copy {
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array has no device members.

/// The argument of one launch of the copy kernel, which must stay under 4 KiB.
struct CopyList {
  static constexpr int kMost = 128;

  void add(const Copy& copy) {
    copies[count] = copy;
    first_tile[count + 1] =
        first_tile[count] + static_cast<unsigned>((copy.bytes + kTileBytes - 1) / kTileBytes);
    ++count;
  }
  unsigned tiles() const { return first_tile[count]; }

  int count = 0;
  double factor = 1;
  unsigned first_tile[kMost + 1] = {};
  Copy copies[kMost] = {};
};

template <typename T>
using Arithmetic = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T>
HALAY_HOST_DEVICE T scaled(T value, double factor) {
  if constexpr (std::is_integral_v<T>) {
    return value;
  } else {
    return static_cast<T>(static_cast<Arithmetic<T>>(value) * static_cast<Arithmetic<T>>(factor));
  }
}

template <typename T>
HALAY_HOST_DEVICE uint4 scaled_unit(uint4 unit, double factor) {
  static_assert(sizeof(unit) == kUnitBytes);
  if constexpr (!std::is_integral_v<T>) {
    T values[kUnitBytes / sizeof(T)];
    memcpy(static_cast<void*>(values), &unit, kUnitBytes);
    for (T& value : values) value = scaled(value, factor);
    memcpy(&unit, values, kUnitBytes);
  }
  return unit;
}

/// One thread's share of one tile. T is the float type to scale, or any integer for a plain copy.
template <typename T>
HALAY_HOST_DEVICE void copy_tile(const CopyList& list, unsigned tile, int thread) {
  int low = 0;
  for (int high = list.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (list.first_tile[middle] <= tile ? low : high) = middle;
  }
  const Copy& copy = list.copies[low];
  const std::size_t begin = (tile - list.first_tile[low]) * kTileBytes;
  const std::size_t bytes = copy.bytes - begin < kTileBytes ? copy.bytes - begin : kTileBytes;
  const std::byte* from = copy.from + begin;
  std::byte* to = copy.to + begin;

  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to)) %
          kUnitBytes ==
      0;
  const auto units = static_cast<int>(aligned ? bytes / kUnitBytes : 0);
  // All loads come before the first store, so that their waits for memory overlap.
  uint4 held[kUnitsPerThread] = {};
  for (int k = 0, i = thread; k < kUnitsPerThread; ++k, i += kThreadsPerBlock) {
    if (i < units) held[k] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (int k = 0, i = thread; k < kUnitsPerThread; ++k, i += kThreadsPerBlock) {
    if (i < units) reinterpret_cast<uint4*>(to)[i] = scaled_unit<T>(held[k], list.factor);
  }
  for (std::size_t i = units * kUnitBytes / sizeof(T) + thread; i < bytes / sizeof(T);
       i += kThreadsPerBlock) {
    reinterpret_cast<T*>(to)[i] = scaled(reinterpret_cast<const T*>(from)[i], list.factor);
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

template <typename T>
inline constexpr bool kIsFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <typename A>
HALAY_HOST_DEVICE A combined(ReduceOp op, A total, A next) {
  if (op == ReduceOp::Sum) return total + next;
  if (op == ReduceOp::Product) return total * next;
  const bool better = op == ReduceOp::Min ? next < total : next > total;
  return better || next != next ? next : total;  // NOLINT(misc-redundant-expression)
}

/// Reduces element `index` of `ranks` rows of `count` elements each, into the first row. 16-bit
/// floats are rounded only at the end. Min and Max keep a NaN.
template <typename T>
HALAY_HOST_DEVICE void reduce_rows(const Reduction& reduction, T* rows, int ranks,
                                   std::size_t count, std::size_t index) {
  const auto input = [=](int rank) { return rows[rank * count + index]; };
  if constexpr (kIsFloat<T>) {
    using A = Arithmetic<T>;
    A total = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const A next = static_cast<A>(input(rank)) * static_cast<A>(reduction.prescale);
      total = rank == 0 ? next : combined(reduction.op, total, next);
    }
    total = total * static_cast<A>(reduction.postscale) / static_cast<A>(reduction.divisor);
    rows[index] = static_cast<T>(total);
  } else {
    rows[index] = exact::reduce<T>(reduction, ranks, input);
  }
}

/// Calls `visit` with a value of the C++ type of `dtype`.
template <typename Visit>
void with_type(DataType dtype, Visit visit) {
  switch (dtype) {
    case DataType::Float16: return visit(__half{});
    case DataType::BFloat16: return visit(__nv_bfloat16{});
    case DataType::Float32: return visit(float{});
    case DataType::Float64: return visit(double{});
    default: return exact::with_type(dtype, visit);
  }
}

}  // namespace halay::cuda
