#pragma once

#include <c10/core/Event.h>

#include "torch_ops/optimizer/watch/parameter_list.h"

namespace halay::detail {

/// Whether the ranks can compare its values: it is an ordinary dense tensor that has some.
bool is_comparable(const at::Tensor& parameter);

/// A view of a few of a comparable parameter's values, as real numbers. Their indices follow from
/// the seed and the shape alone, whatever the layout.
at::Tensor sample_values(const at::Tensor& parameter, std::uint64_t seed);

/// A few values of a few parameters, which come to the host without a wait for the device.
class WeightSample {
 public:
  static constexpr std::int64_t kMaxValues = 32;  ///< Of one parameter.

  struct Part {
    std::size_t position;
    at::Tensor values;  ///< Float64, on the CPU. They are there once is_ready().
  };

  /// A gradient that is missing or sparse counts as zeros.
  enum class Of : std::uint8_t { Weights, Gradients };

  explicit WeightSample(Of of = Of::Weights) : of_(of) {}
  WeightSample(const WeightSample&) = delete;
  WeightSample& operator=(const WeightSample&) = delete;
  ~WeightSample();

  /// Successive rounds take the parameters in turn, and other values of each.
  void take(std::span<const Parameter> parameters, std::uint64_t round);
  void clear() { is_taken_ = false; }

  bool is_taken() const { return is_taken_; }
  bool is_ready() const;

  /// Of the values, once it is ready.
  std::uint64_t hash() const;
  const std::vector<Part>& parts() const { return parts_; }

 private:
  at::Tensor values_of(const Parameter& parameter, std::uint64_t round) const;

  const Of of_;
  std::vector<Part> parts_;
  bool is_taken_ = false;
  bool from_gpu_ = false;
  at::Tensor on_cpu_, on_gpu_, pinned_;  // Each has room for all parts.
  std::optional<c10::Event> copied_;
};

}  // namespace halay::detail
