#include "tests/support/values.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace halay::test {
namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

DataType part_of(DataType dtype) {
  switch (dtype) {
    case DataType::Complex32: return DataType::Float16;
    case DataType::Complex64: return DataType::Float32;
    case DataType::Complex128: return DataType::Float64;
    default: return dtype;
  }
}

bool is_signed(DataType dtype) {
  return dtype < DataType::UInt8 || is_complex(dtype);
}

template <typename T>
void store(std::byte* to, T value) {
  std::memcpy(to, &value, sizeof(T));
}

template <typename T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

void store_real(DataType dtype, std::byte* to, double value) {
  if (dtype == DataType::Float16) return store(to, static_cast<Half>(value));
  if (dtype == DataType::Float32) return store(to, static_cast<float>(value));
  if (dtype == DataType::Float64) return store(to, value);
  if (dtype == DataType::Bool) return store(to, value != 0);
  if (dtype == DataType::BFloat16) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    const auto rounded =
        static_cast<float>(std::ldexp(std::nearbyint(fraction * 256), exponent - 8));
    return store(to, static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(rounded) >> 16));
  }
  const auto whole = static_cast<std::int64_t>(value);
  std::memcpy(to, &whole, size_of(dtype));
}

double load_real(DataType dtype, const std::byte* from) {
  switch (dtype) {
    case DataType::Float16: return load<Half>(from);
    case DataType::BFloat16:
      return std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(from)} << 16);
    case DataType::Float32: return load<float>(from);
    case DataType::Float64: return load<double>(from);
    default: break;
  }
  std::uint64_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  const std::size_t unused = 64 - 8 * size_of(dtype);
  if (!is_signed(dtype)) return static_cast<double>(bits);
  return static_cast<double>(static_cast<std::int64_t>(bits << unused) >> unused);
}

// The output function of SplitMix64.
std::uint64_t scramble(std::uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

bool is_complex(DataType dtype) {
  return part_of(dtype) != dtype;
}

bool is_integer(DataType dtype) {
  return epsilon_of(dtype) == 0;
}

bool is_defined(DataType dtype, ReduceOp op) {
  if (op == Adasum) return dtype <= DataType::Float64;
  if (dtype == DataType::Bool) return op != Average;
  if (dtype == DataType::Complex32 && op == Product) return false;
  return !is_complex(dtype) || (op != Min && op != Max);
}

double epsilon_of(DataType dtype) {
  switch (part_of(dtype)) {
    case DataType::Float16: return 0x1p-10;
    case DataType::BFloat16: return 0x1p-7;
    case DataType::Float32: return 0x1p-23;
    case DataType::Float64: return 0x1p-52;
    default: return 0;
  }
}

Bytes encode(DataType dtype, const std::vector<Number>& numbers) {
  const std::size_t size = size_of(dtype);
  Bytes bytes(numbers.size() * size);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    store_real(part_of(dtype), &bytes[i * size], numbers[i].real());
    if (is_complex(dtype))
      store_real(part_of(dtype), &bytes[i * size + size / 2], numbers[i].imag());
  }
  return bytes;
}

std::vector<Number> decode(DataType dtype, std::span<const std::byte> bytes) {
  const std::size_t size = size_of(dtype);
  std::vector<Number> numbers;
  numbers.reserve(bytes.size() / size);
  for (std::size_t at = 0; at < bytes.size(); at += size) {
    numbers.emplace_back(load_real(part_of(dtype), &bytes[at]),
                         is_complex(dtype) ? load_real(part_of(dtype), &bytes[at + size / 2]) : 0);
  }
  return numbers;
}

std::vector<Number> small_numbers(DataType dtype, int rank, std::size_t count, unsigned seed,
                                  std::size_t first) {
  const int lowest = is_signed(dtype) ? -3 : 0;
  const int highest = dtype == DataType::Bool ? 1 : 3;
  const std::uint64_t choices = highest - lowest + 1;
  const auto choose = [&](std::uint64_t half) {
    return lowest + static_cast<int>((half * choices) >> 32);
  };
  const std::uint64_t start = scramble((std::uint64_t{seed} << 32) + rank + 1) + first;
  const bool has_two_parts = is_complex(dtype);
  std::vector<Number> numbers(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t bits = scramble(start + i);
    numbers[i].real(choose(bits >> 32));
    if (has_two_parts) numbers[i].imag(choose(bits & 0xffffffff));
  }
  return numbers;
}

Bytes small_bytes(DataType dtype, int rank, std::size_t count, unsigned seed) {
  Bytes bytes;
  bytes.reserve(count * size_of(dtype));
  for (std::size_t first = 0; first < count; first += kNumbersAtOnce) {
    const std::size_t length = std::min(kNumbersAtOnce, count - first);
    const Bytes part = encode(dtype, small_numbers(dtype, rank, length, seed, first));
    bytes.insert(bytes.end(), part.begin(), part.end());
  }
  return bytes;
}

std::vector<Number> reference(const Signature& signature,
                              const std::vector<std::vector<Number>>& inputs) {
  std::vector<Number> result(inputs.front().size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    Number& total = result[i];
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      Number next = inputs[rank][i] * signature.prescale;
      if (is_integer(signature.dtype)) next = std::trunc(next.real());
      if (rank == 0) {
        total = next;
      } else if (signature.op == Product) {
        total *= next;
      } else if (signature.op == Min || signature.op == Max) {
        if ((next.real() < total.real()) == (signature.op == Min)) total = next;
      } else {
        total += next;
      }
    }
    total *= signature.postscale;
    if (signature.op == Average) total /= static_cast<double>(inputs.size());
  }
  return decode(signature.dtype, encode(signature.dtype, result));
}

std::optional<std::size_t> first_difference(const std::vector<Number>& actual,
                                            const std::vector<Number>& expected, double tolerance) {
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const bool is_near = actual[i] == expected[i] || std::abs(actual[i] - expected[i]) <= tolerance;
    if (!is_near) return i;
  }
  return std::nullopt;
}

}  // namespace halay::test
