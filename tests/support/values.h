#pragma once

// Numbers in each dtype, written without any of the product's own arithmetic.

#include <halay/types.h>

#include <array>
#include <complex>
#include <optional>
#include <span>
#include <vector>

namespace halay::test {

using Number = std::complex<double>;
using Bytes = std::vector<std::byte>;

inline constexpr std::array kDataTypes{
    DataType::Float16, DataType::BFloat16,  DataType::Float32,   DataType::Float64,
    DataType::Int8,    DataType::Int16,     DataType::Int32,     DataType::Int64,
    DataType::UInt8,   DataType::UInt16,    DataType::UInt32,    DataType::UInt64,
    DataType::Bool,    DataType::Complex32, DataType::Complex64, DataType::Complex128};
inline constexpr std::array kOps{Average, Sum, Min, Max, Product};

bool is_complex(DataType dtype);
bool is_integer(DataType dtype);

/// Whether `op` means something for `dtype`.
bool is_defined(DataType dtype, ReduceOp op);

/// The distance from 1 to the next number, or 0 for an exact type.
double epsilon_of(DataType dtype);

/// Floats round to nearest, and integers are truncated and wrap around.
Bytes encode(DataType dtype, const std::vector<Number>& numbers);
std::vector<Number> decode(DataType dtype, std::span<const std::byte> bytes);

/// Whole numbers that differ by rank, so small that every op on five ranks is exact in any dtype.
/// They are a part of an endless sequence, from the index `first` on.
std::vector<Number> small_numbers(DataType dtype, int rank, std::size_t count, unsigned seed,
                                  std::size_t first = 0);

/// So many Numbers stay in the cache, and need no fresh pages, which are slow under a sanitizer.
inline constexpr std::size_t kNumbersAtOnce = 1024;

/// The same numbers, encoded.
Bytes small_bytes(DataType dtype, int rank, std::size_t count, unsigned seed);

/// What an allreduce of `inputs`, one for each rank, should give.
std::vector<Number> reference(const Signature& signature,
                              const std::vector<std::vector<Number>>& inputs);

/// The first index at which two lists of one length are further apart than `tolerance`.
std::optional<std::size_t> first_difference(const std::vector<Number>& actual,
                                            const std::vector<Number>& expected, double tolerance);

template <typename T>
Bytes bytes_of(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const std::byte*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

}  // namespace halay::test
