#pragma once

#include <halay/types.h>

namespace halay {

/// The arithmetic of an allreduce: postscale * op(prescale * input) / divisor.
struct Reduction {
  DataType dtype = DataType::Float32;
  ReduceOp op = ReduceOp::Sum;  ///< Never Average, which is a Sum with a divisor.
  int divisor = 1;
  double prescale = 1;
  double postscale = 1;

  /// The simplest form of what `signature` asks of `ranks` ranks: a complex sum is a sum of twice
  /// as many reals, and bool's "or" and "and" are the Max and Min of bytes.
  static Reduction of(const Signature& signature, DataType dtype, int ranks);
  static Reduction of(const Signature& signature, int ranks) {
    return of(signature, signature.dtype, ranks);
  }

  bool is_scaled() const { return divisor != 1 || prescale != 1 || postscale != 1; }
  bool is_bitwise() const { return op >= ReduceOp::BitAnd; }
  bool is_real_float() const { return dtype <= DataType::Float64; }
  bool is_16_bit_float() const { return dtype <= DataType::BFloat16; }
  bool is_complex() const { return dtype >= DataType::Complex32; }

  /// Scaled integers and complex products go element by element, through exact.h, and need the
  /// inputs of all ranks in one place.
  bool is_elementwise() const { return is_complex() || (!is_real_float() && is_scaled()); }

  bool operator==(const Reduction&) const = default;
};

inline Reduction Reduction::of(const Signature& signature, DataType dtype, int ranks) {
  Reduction reduction{dtype, signature.op, 1, signature.prescale, signature.postscale};
  if (reduction.op == Average) {
    reduction.op = Sum;
    reduction.divisor = ranks;
  }
  if (reduction.op == Adasum && ranks == 1) reduction.op = Sum;
  if (reduction.dtype == DataType::Bool) {
    reduction.dtype = DataType::UInt8;
    if (!reduction.is_bitwise())
      reduction.op = reduction.op == Sum || reduction.op == Max ? Max : Min;
  }
  if (reduction.op == Sum) {
    if (reduction.dtype == DataType::Complex32) reduction.dtype = DataType::Float16;
    if (reduction.dtype == DataType::Complex64) reduction.dtype = DataType::Float32;
    if (reduction.dtype == DataType::Complex128) reduction.dtype = DataType::Float64;
  }
  return reduction;
}

}  // namespace halay
