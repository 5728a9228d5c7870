#pragma once

#include "torch_ops/optimizer/watch/write_mark.h"

namespace halay::detail {

/// Remembers the gradient that a step has used, to notice a new one that no hook has seen: that of
/// a CUDA graph's replay, or one that the script assigns or adds itself. Not thread-safe.
class UsedGradient {
 public:
  void note_pass();
  void note_capture();
  void note_step(const at::Tensor& gradient);
  void note_clearing();

  /// For a parameter of no optimizer that Halay sees, whose steps show only in its weights.
  void note_pass_without_optimizer(const at::Tensor& parameter);

  /// Whether its weights have changed since its last pass.
  bool has_moved(const at::Tensor& parameter) const;

  /// Whether a step has used all of such a parameter's gradient. False if that is not known.
  bool is_used_up(const at::Tensor& parameter);

  /// Since the last step. A gradient that has only been cleared may count too.
  bool may_be_new(const at::Tensor& gradient) const;

 private:
  bool hooks_see_passes() const { return has_had_pass_ && !is_captured_; }

  bool has_had_pass_ = false;
  bool is_captured_ = false;
  bool has_stepped_ = false;  // Since the last pass or clearing.
  at::Tensor weights_;        // Their checksum at that pass, if there is no optimizer.
  std::optional<Location> location_;
  std::uint32_t version_ = 0;
  WriteMark values_;  // Only where hooks do not see the passes, since it costs a copy.
};

/// 0 for a tensor that counts none.
std::uint32_t version_of(const at::Tensor& gradient);

}  // namespace halay::detail
