#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace halay::detail {

/// What PowerSGD knows of the factor that a GradScaler has put into the gradients. The errors are
/// kept without it. It never multiplies a result, so a wrong guess cannot part the ranks.
class LossScale {
 public:
  /// Before each vote: the scalar of the optimizer's scaler, if it has one, and whether this rank's
  /// gradients seem to have it. It may change in place between a step and the next backward pass.
  /// True if it is another tensor.
  bool set(const at::Tensor& scalar, bool is_in_own_gradients) {
    is_in_own_gradients_ = is_in_own_gradients;
    return !std::exchange(scalar_, scalar).is_same(scalar);
  }
  bool is_in_own_gradients() const { return is_in_own_gradients_; }

  /// The scaler shows that the gradients of the last exchange had `scalar`.
  void reveal(const at::Tensor& scalar) {
    if (was_used_ && scalar_.is_same(scalar)) return;
    const at::Tensor guess = if_used(was_used_);
    correction_ *= (guess.defined() ? guess.item<double>() : 1) / scalar.item<double>();
    was_used_ = true;
  }

  /// What the errors have yet to be multiplied by. It waits for a vote, since other ranks may be
  /// reading them.
  double correction() const { return correction_; }
  double take_correction() { return std::exchange(correction_, 1); }

  /// Whether the last new gradients were scaled. Factors that leave before the vote assume so too.
  bool was_used() const { return was_used_; }
  void note_use(bool is_used) { was_used_ = is_used; }

  /// Undefined stands for 1.
  at::Tensor if_used(bool is_used) const { return is_used ? scalar_ : at::Tensor(); }

 private:
  at::Tensor scalar_;
  bool is_in_own_gradients_ = false;
  bool was_used_ = false;
  double correction_ = 1;
};

}  // namespace halay::detail
