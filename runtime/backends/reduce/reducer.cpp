#include "runtime/backends/reduce/reducer.h"

#include <halay/error.h>

#include <cstring>
#include <span>

#include "runtime/backends/reduce/exact.h"
#include "runtime/backends/reduce/float_mode.h"

namespace halay {
namespace {

template <typename T>
void reduce_elementwise(const Reduction& reduction, const Operands& operands) {
  for (std::size_t at = 0; at < operands.bytes; at += sizeof(T)) {
    const T result = exact::reduce<T>(reduction, operands.source_count, [&](int source) {
      T value;
      std::memcpy(&value, operands.sources[source] + at, sizeof(T));
      return value;
    });
    std::memcpy(operands.output + at, &result, sizeof(T));
    if (operands.copy != nullptr) std::memcpy(operands.copy + at, &result, sizeof(T));
  }
}

}  // namespace

bool Reducer::supports(Simd simd) {
#ifdef __x86_64__
  if (simd == Simd::Avx2) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
  if (simd == Simd::Avx512) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }
#endif
  return simd == Simd::Auto || simd == Simd::Baseline;
}

Reducer::Reducer(Simd simd) {
  if (!supports(simd)) {
    throw Error(ErrorCode::InvalidSetting, "HALAY_SIMD names instructions that this CPU lacks");
  }
#ifdef __x86_64__
  const auto chosen = [simd](Simd set) {
    return simd == set || (simd == Simd::Auto && supports(set));
  };
  if (chosen(Simd::Avx512)) {
    kernel_ = avx512::reduce;
    copy_past_cache_ = avx512::copy_past_cache;
    name_ = "avx512";
  } else if (chosen(Simd::Avx2)) {
    kernel_ = avx2::reduce;
    copy_past_cache_ = avx2::copy_past_cache;
    name_ = "avx2";
  }
#endif
}

void Reducer::operator()(const Reduction& reduction, const Operands& operands) const {
  const DefaultFloatMode mode;
  if (!reduction.is_elementwise()) {
    kernel_(reduction, operands);
    return;
  }
  for (const SideCopy& copy : std::span(operands.side_copies, operands.side_copy_count)) {
    std::memcpy(copy.to, copy.from, operands.bytes);
  }
  exact::with_type(reduction.dtype,
                   [&]<typename T>(T) { reduce_elementwise<T>(reduction, operands); });
}

}  // namespace halay
