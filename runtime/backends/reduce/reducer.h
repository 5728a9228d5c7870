#pragma once

#include <halay/settings.h>

#include "runtime/backends/reduce/kernels.h"

namespace halay {

/// Runs reductions on the CPU, with the kernels of one instruction set.
class Reducer {
 public:
  /// Auto takes the widest that this CPU has. Throws InvalidSetting for one that it lacks.
  explicit Reducer(Simd simd);

  static bool supports(Simd simd);

  void operator()(const Reduction& reduction, const Operands& operands) const;

  /// Like memcpy, but writes straight to main memory, which spares reading `to` from there first.
  void copy_past_cache(std::byte* to, const std::byte* from, std::size_t bytes) const {
    copy_past_cache_(to, from, bytes);
  }

  std::string_view instruction_set() const { return name_; }

 private:
  Kernel kernel_ = baseline::reduce;
  CopyKernel copy_past_cache_ = baseline::copy_past_cache;
  std::string_view name_ = "baseline";
};

}  // namespace halay
