// The vector kernels, in the compiler's portable vector types. This file is compiled once for each
// instruction set. It must call no inline function of another header, since the linker could pick
// this file's copy for a CPU that cannot run it.
//
// An element's result depends only on its inputs: not on its place in a vector, on the vector
// width or on the CPU. For that, multiplies and adds are never fused (-ffp-contract=off), tails go
// through the same code as whole vectors, and all NaNs come out as the same NaN.

#include "runtime/backends/reduce/kernels.h"

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace halay::HALAY_INSTRUCTION_SET {
namespace {

#ifdef __AVX512F__
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif

template <typename T, int Bytes>
struct VectorOf {
  using Type __attribute__((vector_size(Bytes))) = T;
};
template <typename T, int Bytes = kWidth>
using Vector = typename VectorOf<T, Bytes>::Type;

constexpr std::size_t kLine = 64;

// For a loop that reads `Bytes` at `from`. The processor's own prefetching stops at each page's
// end, and falls behind in a loop that reads from several places. A prefetch cannot fault.
template <std::size_t Bytes>
[[gnu::always_inline]] inline void prefetch_beyond(const std::byte* from) {
  constexpr std::size_t kDistance = 2048;
  for (std::size_t i = 0; i + kLine <= Bytes; i += kLine) __builtin_prefetch(from + kDistance + i);
}

// A format says how values are stored, and in which type they are combined. A stored vector widens
// to kParts vectors of that type.
template <typename T>
struct Plain {
  using Value = T;
  using Stored = Vector<T>;
  static constexpr int kParts = 1;
  static Vector<T> widen(Stored stored, int /*part*/) { return stored; }
  static Stored narrow(Vector<T> values, int /*part*/) { return values; }
};

struct Float16 {
  using Value = float;
  using Stored = Vector<std::uint16_t, kWidth / 2>;
  static constexpr int kParts = 1;
#ifdef __AVX512F__
  // The masked forms, because GCC warns about the undefined operand inside the plain ones.
  static Vector<float> widen(Stored stored, int /*part*/) {
    return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, stored));
  }
  static Stored narrow(Vector<float> values, int /*part*/) {
    return __builtin_bit_cast(Stored,
                              _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static Vector<float> widen(Stored stored, int /*part*/) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, stored));
  }
  static Stored narrow(Vector<float> values, int /*part*/) {
    return __builtin_bit_cast(Stored, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#else
#ifdef __aarch64__
  using Halves = Vector<__fp16, kWidth / 2>;
#else
  using Halves = Vector<_Float16, kWidth / 2>;
#endif
  static Vector<float> widen(Stored stored, int /*part*/) {
    return __builtin_convertvector(__builtin_bit_cast(Halves, stored), Vector<float>);
  }
  static Stored narrow(Vector<float> values, int /*part*/) {
    return __builtin_bit_cast(Stored, __builtin_convertvector(values, Halves));
  }
#endif
};

// A bfloat16 is the upper half of a float. So a mask and a shift make two vectors of floats, of the
// odd and of the even elements, and no value has to move between lanes.
struct BFloat16 {
  using Value = float;
  using Stored = Vector<std::uint32_t>;
  static constexpr int kParts = 2;
  static Vector<float> widen(Stored stored, int part) {
    return __builtin_bit_cast(Vector<float>, part == 0 ? stored << 16 : stored & 0xffff0000);
  }
  // To nearest, ties to even. The one NaN that gets here has no low bits, and so stays a NaN.
  static Stored narrow(Vector<float> values, int part) {
    const auto bits = __builtin_bit_cast(Stored, values);
    const Stored rounded = bits + 0x7fff + ((bits >> 16) & 1);
    return part == 0 ? rounded >> 16 : rounded & 0xffff0000;
  }
};

// With `IsPair` there are two sources and no prescale, which leaves the loop few branches.
template <typename Format, ReduceOp Op, bool IsPair = false>
class Loop {
 public:
  Loop(const Reduction& reduction, const Operands& operands)
      : operands_(operands),
        first_(operands.sources[0]),
        second_(IsPair ? operands.sources[1] : nullptr),
        prescale_(reduction.prescale),
        prescaled_(!IsPair && (reduction.prescale != 1 || operands.weights != nullptr)) {
    if constexpr (kFloat) {
      // Multiplying is faster, but rounds like a division only for a power of two.
      const bool power_of_two = (reduction.divisor & (reduction.divisor - 1)) == 0;
      divisor_ = static_cast<Value>(power_of_two ? 1 : reduction.divisor);
      postscale_ = static_cast<Value>(reduction.postscale / (power_of_two ? reduction.divisor : 1));
    }
  }

  // Inlined, since the compiler must otherwise assume that each store changes the members.
  [[gnu::always_inline]] void run() const {
    constexpr int kUnroll = 4;
    constexpr std::size_t kStep = sizeof(Stored), kBlock = kUnroll * kStep;
    std::size_t at = 0;
    for (; at + kBlock <= operands_.bytes; at += kBlock) {
      for (int c = 0; c < operands_.side_copy_count; ++c) {
        const SideCopy copy = operands_.side_copies[c];
        prefetch_beyond<kBlock>(copy.from + at);
        for (std::size_t i = at; i < at + kBlock; i += kWidth) {
          Vector<char> bytes;
          std::memcpy(&bytes, copy.from + i, kWidth);
          std::memcpy(copy.to + i, &bytes, kWidth);
        }
      }
      step<kUnroll>(at, kStep);
    }
    for (int c = 0; c < operands_.side_copy_count; ++c) {
      const SideCopy copy = operands_.side_copies[c];
      std::memcpy(copy.to + at, copy.from + at, operands_.bytes - at);
    }
    for (; at + kStep <= operands_.bytes; at += kStep) step<1>(at, kStep);
    if (at < operands_.bytes) step<1>(at, operands_.bytes - at);
  }

 private:
  using Value = typename Format::Value;
  using Stored = typename Format::Stored;
  using Values = Vector<Value>;
  static constexpr bool kFloat = std::is_floating_point_v<Value>;
  static constexpr int kParts = Format::kParts;

  // NOLINTBEGIN(misc-redundant-expression): x != x finds the NaNs of a vector.
  [[gnu::always_inline]] static Values combine(Values total, Values next) {
    if constexpr (Op == ReduceOp::Sum) return total + next;
    if constexpr (Op == ReduceOp::Product) return total * next;
    if constexpr (Op == ReduceOp::BitAnd) return total & next;
    if constexpr (Op == ReduceOp::BitOr) return total | next;
    if constexpr (Op == ReduceOp::BitXor) return total ^ next;
    const Values better = (Op == ReduceOp::Min ? next < total : next > total) ? next : total;
    if constexpr (kFloat) return next != next ? next : better;
    return better;
  }

  [[gnu::always_inline]] static Values with_one_nan(Values total) {
    if constexpr (kFloat) {
      return total != total ? Values{} + static_cast<Value>(__builtin_nan("")) : total;
    }
    return total;
  }
  // NOLINTEND(misc-redundant-expression)

  // Vector `index` of those that start at `from`, counted in parts.
  [[gnu::always_inline]] Values load(int source, const std::byte* from, int index,
                                     std::size_t bytes) const {
    Stored stored{};
    std::memcpy(&stored, from + index / kParts * bytes, bytes);
    Values values = Format::widen(stored, index % kParts);
    if constexpr (kFloat) {
      if (prescaled_) {
        const int weight = operands_.weights == nullptr ? 1 : operands_.weights[source];
        values *= static_cast<Value>(prescale_ * weight);
      }
    }
    return values;
  }

  // `Count` vectors of `bytes` each. All loads come before the first store. The loops over them
  // must be unrolled, so that the totals stay in registers.
  template <int Count>
  [[gnu::always_inline]] void step(std::size_t at, std::size_t bytes) const {
    Values totals[Count * kParts];  // NOLINT(modernize-avoid-c-arrays): see the top of the file.
    prefetch_beyond<Count * sizeof(Stored)>(first_ + at);
#pragma GCC unroll 8
    for (int i = 0; i < Count * kParts; ++i) totals[i] = load(0, first_ + at, i, bytes);
    for (int source = 1; source < (IsPair ? 2 : operands_.source_count); ++source) {
      const std::byte* from = (IsPair ? second_ : operands_.sources[source]) + at;
      prefetch_beyond<Count * sizeof(Stored)>(from);
#pragma GCC unroll 8
      for (int i = 0; i < Count * kParts; ++i) {
        totals[i] = combine(totals[i], load(source, from, i, bytes));
      }
    }
    if constexpr (kFloat) {
      if (divisor_ != 1) {
        for (Values& total : totals) total /= divisor_;
      }
      if (postscale_ != 1) {
        for (Values& total : totals) total *= postscale_;
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      Stored stored = Format::narrow(with_one_nan(totals[i * kParts]), 0);
      if constexpr (kParts == 2) stored |= Format::narrow(with_one_nan(totals[2 * i + 1]), 1);
      std::memcpy(operands_.output + at + i * bytes, &stored, bytes);
      if (operands_.copy != nullptr) std::memcpy(operands_.copy + at + i * bytes, &stored, bytes);
    }
  }

  Operands operands_;
  const std::byte* first_;
  const std::byte* second_;
  double prescale_;
  bool prescaled_;
  Value divisor_ = 1;
  Value postscale_ = 1;
};

// Signed sums and products run as unsigned ones: the same bits, and overflow is defined.
template <typename Ordered, typename Wrapping = Ordered>
void run(const Reduction& reduction, const Operands& operands) {
  switch (reduction.op) {
    case ReduceOp::Min: return Loop<Ordered, ReduceOp::Min>(reduction, operands).run();
    case ReduceOp::Max: return Loop<Ordered, ReduceOp::Max>(reduction, operands).run();
    case ReduceOp::Product: return Loop<Wrapping, ReduceOp::Product>(reduction, operands).run();
    default: return Loop<Wrapping, ReduceOp::Sum>(reduction, operands).run();
  }
}

template <typename Format>
void run_float(const Reduction& reduction, const Operands& operands) {
  if (reduction.op == ReduceOp::Sum && operands.source_count == 2 && reduction.prescale == 1 &&
      operands.weights == nullptr) {
    Loop<Format, ReduceOp::Sum, true>(reduction, operands).run();
  } else {
    run<Format>(reduction, operands);
  }
}

template <typename T>
void run_integer(const Reduction& reduction, const Operands& operands) {
  run<Plain<T>, Plain<std::make_unsigned_t<T>>>(reduction, operands);
}

}  // namespace

void reduce(const Reduction& reduction, const Operands& operands) {
  using Bytes = Plain<std::uint8_t>;
  switch (reduction.op) {
    case ReduceOp::BitAnd: return Loop<Bytes, ReduceOp::BitAnd>(reduction, operands).run();
    case ReduceOp::BitOr: return Loop<Bytes, ReduceOp::BitOr>(reduction, operands).run();
    case ReduceOp::BitXor: return Loop<Bytes, ReduceOp::BitXor>(reduction, operands).run();
    default: break;
  }
  switch (reduction.dtype) {
    case DataType::Float16: return run_float<Float16>(reduction, operands);
    case DataType::BFloat16: return run_float<BFloat16>(reduction, operands);
    case DataType::Float32: return run_float<Plain<float>>(reduction, operands);
    case DataType::Float64: return run_float<Plain<double>>(reduction, operands);
    case DataType::Int8: return run_integer<std::int8_t>(reduction, operands);
    case DataType::Int16: return run_integer<std::int16_t>(reduction, operands);
    case DataType::Int32: return run_integer<std::int32_t>(reduction, operands);
    case DataType::Int64: return run_integer<std::int64_t>(reduction, operands);
    case DataType::UInt8: return run_integer<std::uint8_t>(reduction, operands);
    case DataType::UInt16: return run_integer<std::uint16_t>(reduction, operands);
    case DataType::UInt32: return run_integer<std::uint32_t>(reduction, operands);
    case DataType::UInt64: return run_integer<std::uint64_t>(reduction, operands);
    default: __builtin_trap();
  }
}

void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = 0;
#ifdef __x86_64__
  // Only whole cache lines gain, and a short copy would not pay for the fence.
  constexpr std::size_t kLeastBytes = 4096;
  if (bytes >= kLeastBytes) {
    at = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(to, from, at);
    for (const std::size_t end = bytes - (bytes - at) % kLine; at < end; at += kWidth) {
      Vector<float> values;
      std::memcpy(&values, from + at, kWidth);
      auto* const line = reinterpret_cast<float*>(to + at);
#ifdef __AVX512F__
      _mm512_stream_ps(line, values);
#elif defined(__AVX2__)
      _mm256_stream_ps(line, values);
#else
      _mm_stream_ps(line, values);
#endif
    }
    _mm_sfence();  // Later stores, such as a flag's, could overtake these.
  }
#endif
  std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace halay::HALAY_INSTRUCTION_SET
