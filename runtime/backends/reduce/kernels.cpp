// The vector kernels, in the compiler's portable vector types. This file is compiled once for each
// instruction set. It must call no inline function of another header, since the linker could pick
// this file's copy for a CPU that cannot run it.
//
// An element's result depends only on its inputs: not on its place in a vector, on the vector
// width or on the CPU. For that, multiplies and adds are never fused (-ffp-contract=off), tails go
// through the same code as whole vectors, and all NaNs come out as the same NaN.

#include "runtime/backends/reduce/kernels.h"

#include <cstring>
#include <type_traits>

#ifdef __AVX2__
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

// A format says how values are stored, and in which type they are combined.
template <typename T>
struct Plain {
  using Value = T;
  using Stored = Vector<T>;
  static Vector<T> widen(Stored stored) { return stored; }
  static Stored narrow(Vector<T> values) { return values; }
};

struct Float16 {
  using Value = float;
  using Stored = Vector<std::uint16_t, kWidth / 2>;
#ifdef __AVX512F__
  // The masked forms, because GCC warns about the undefined operand inside the plain ones.
  static Vector<float> widen(Stored stored) {
    return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, stored));
  }
  static Stored narrow(Vector<float> values) {
    return __builtin_bit_cast(Stored,
                              _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__AVX2__)
  static Vector<float> widen(Stored stored) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, stored));
  }
  static Stored narrow(Vector<float> values) {
    return __builtin_bit_cast(Stored, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  }
#else
#ifdef __aarch64__
  using Halves = Vector<__fp16, kWidth / 2>;
#else
  using Halves = Vector<_Float16, kWidth / 2>;
#endif
  static Vector<float> widen(Stored stored) {
    return __builtin_convertvector(__builtin_bit_cast(Halves, stored), Vector<float>);
  }
  static Stored narrow(Vector<float> values) {
    return __builtin_bit_cast(Stored, __builtin_convertvector(values, Halves));
  }
#endif
};

struct BFloat16 {
  using Value = float;
  using Stored = Vector<std::uint16_t, kWidth / 2>;
  using Bits = Vector<std::uint32_t>;
  static Vector<float> widen(Stored stored) {
    return __builtin_bit_cast(Vector<float>, __builtin_convertvector(stored, Bits) << 16);
  }
  // To nearest, ties to even. The one NaN that gets here has no low bits, and so stays a NaN.
  static Stored narrow(Vector<float> values) {
    const auto bits = __builtin_bit_cast(Bits, values);
    return __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Stored);
  }
};

template <typename Format, ReduceOp Op>
class Loop {
 public:
  Loop(const Reduction& reduction, const Operands& operands)
      : operands_(operands),
        prescale_(reduction.prescale),
        prescaled_(reduction.prescale != 1 || operands.weights != nullptr) {
    if constexpr (kFloat) {
      // Multiplying is faster, but rounds like a division only for a power of two.
      const bool power_of_two = (reduction.divisor & (reduction.divisor - 1)) == 0;
      divisor_ = static_cast<Value>(power_of_two ? 1 : reduction.divisor);
      postscale_ = static_cast<Value>(reduction.postscale / (power_of_two ? reduction.divisor : 1));
    }
  }

  void run() const {
    constexpr int kUnroll = 4;
    constexpr std::size_t kStep = sizeof(Stored);
    std::size_t at = 0;
    for (; at + kUnroll * kStep <= operands_.bytes; at += kUnroll * kStep) {
      for (int c = 0; c < operands_.side_copy_count; ++c) {
        const SideCopy copy = operands_.side_copies[c];
        for (std::size_t i = at; i < at + kUnroll * kStep; i += kStep) {
          Stored stored;
          std::memcpy(&stored, copy.from + i, kStep);
          std::memcpy(copy.to + i, &stored, kStep);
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

  [[gnu::always_inline]] Values finish(Values total) const {
    if constexpr (kFloat) {
      if (divisor_ != 1) total /= divisor_;
      if (postscale_ != 1) total *= postscale_;
      return total != total ? Values{} + static_cast<Value>(__builtin_nan("")) : total;
    }
    return total;
  }
  // NOLINTEND(misc-redundant-expression)

  [[gnu::always_inline]] Values load(int source, std::size_t at, std::size_t bytes) const {
    Stored stored{};
    std::memcpy(&stored, operands_.sources[source] + at, bytes);
    Values values = Format::widen(stored);
    if constexpr (kFloat) {
      if (prescaled_) {
        const int weight = operands_.weights == nullptr ? 1 : operands_.weights[source];
        values *= static_cast<Value>(prescale_ * weight);
      }
    }
    return values;
  }

  // `Count` vectors of `bytes` each. All loads come before the first store.
  template <int Count>
  [[gnu::always_inline]] void step(std::size_t at, std::size_t bytes) const {
    Values totals[Count];  // NOLINT(modernize-avoid-c-arrays): see the top of the file.
    for (int i = 0; i < Count; ++i) totals[i] = load(0, at + i * bytes, bytes);
    for (int source = 1; source < operands_.source_count; ++source) {
      for (int i = 0; i < Count; ++i) {
        totals[i] = combine(totals[i], load(source, at + i * bytes, bytes));
      }
    }
    for (int i = 0; i < Count; ++i) {
      const Stored stored = Format::narrow(finish(totals[i]));
      std::memcpy(operands_.output + at + i * bytes, &stored, bytes);
      if (operands_.copy != nullptr) std::memcpy(operands_.copy + at + i * bytes, &stored, bytes);
    }
  }

  Operands operands_;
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
    case DataType::Float16: return run<Float16>(reduction, operands);
    case DataType::BFloat16: return run<BFloat16>(reduction, operands);
    case DataType::Float32: return run<Plain<float>>(reduction, operands);
    case DataType::Float64: return run<Plain<double>>(reduction, operands);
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

}  // namespace halay::HALAY_INSTRUCTION_SET
