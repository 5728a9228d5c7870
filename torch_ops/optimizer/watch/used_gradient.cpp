#include "torch_ops/optimizer/watch/used_gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/view_as_real.h>

#include "torch_ops/ops/core/call.h"

namespace halay::detail {
namespace {

// A version counter misses writes through data(), such as those of LibTorch's SGD, and a sum of
// floats would round a small step away. This waits for no device.
at::Tensor sum_of_bits(const at::Tensor& parameter) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (!has_memory(parameter) || parameter.is_conj() || parameter.is_neg()) return {};
  const at::Tensor real = parameter.is_complex() ? at::view_as_real(parameter) : parameter;
  for (const at::ScalarType type : {at::kShort, at::kInt, at::kLong}) {
    if (c10::elementSize(type) == real.itemsize()) return real.view(type).sum(type);
  }
  return {};
}

}  // namespace

std::uint32_t version_of(const at::Tensor& gradient) {
  const c10::VariableVersion& counter = gradient.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

void UsedGradient::note_pass() {
  has_had_pass_ = true;
  values_.clear();
  note_clearing();
}

void UsedGradient::note_pass_without_optimizer(const at::Tensor& parameter) {
  note_pass();
  if (!is_captured_) weights_ = sum_of_bits(parameter);
}

void UsedGradient::note_clearing() {
  has_stepped_ = false;
  weights_.reset();
}

void UsedGradient::note_capture() {
  is_captured_ = true;
  values_.clear();
  note_clearing();
}

void UsedGradient::note_step(const at::Tensor& gradient) {
  has_stepped_ = true;
  weights_.reset();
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

bool UsedGradient::has_moved(const at::Tensor& parameter) const {
  if (!weights_.defined()) return false;
  const at::Tensor now = sum_of_bits(parameter);
  return now.defined() && now.item<std::int64_t>() != weights_.item<std::int64_t>();
}

bool UsedGradient::is_used_up(const at::Tensor& parameter) {
  if (has_moved(parameter)) note_step(parameter.grad());
  return has_stepped_ && !may_be_new(parameter.grad());
}

}  // namespace halay::detail
