#include "torch_ops/optimizer/watch/used_gradient.h"

namespace halay::detail {

std::uint32_t version_of(const at::Tensor& gradient) {
  const c10::VariableVersion& counter = gradient.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

void UsedGradient::note_pass() {
  has_had_pass_ = true;
  values_.clear();
}

void UsedGradient::note_capture() {
  is_captured_ = true;
  values_.clear();
}

void UsedGradient::note_step(const at::Tensor& gradient) {
  location_ = Location(gradient);
  values_.clear();
  if (!gradient.defined()) return;
  version_ = version_of(gradient);
  if (hooks_see_passes()) return;
  values_.set(gradient);
  values_.save();
}

// One write is taken for the clearing, so that an ordinary loop's commit reads no gradient.
bool UsedGradient::may_be_new(const at::Tensor& gradient) const {
  if (!hooks_see_passes()) return !values_ || !values_.holds(gradient);
  return location_ && (!location_->is_of(gradient) || version_of(gradient) - version_ > 1);
}

}  // namespace halay::detail
