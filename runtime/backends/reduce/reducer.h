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

  std::string_view instruction_set() const { return name_; }

 private:
  Kernel kernel_ = baseline::reduce;
  std::string_view name_ = "baseline";
};

}  // namespace halay
