#include "torch_ops/gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

#include "torch_ops/launch.h"

namespace halay::detail {
namespace {

using torch::autograd::variable_list;
using Callback = std::function<void()>;

struct PreHook final : torch::autograd::FunctionPreHook {
  explicit PreHook(Callback callback) : callback(std::move(callback)) {}
  variable_list operator()(const variable_list& gradients) override {
    callback();
    return gradients;
  }
  Callback callback;
};

struct PostHook final : torch::autograd::FunctionPostHook {
  explicit PostHook(Callback callback) : callback(std::move(callback)) {}
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    callback();
    return outputs;
  }
  Callback callback;
};

bool same_kind(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.dtype() == b.dtype() && a.device() == b.device();
}

}  // namespace

// A parameter holds its accumulator only weakly, so the hooks would vanish without this reference.
struct Gradient::Hooks {
  Hooks(const at::Tensor& parameter, Callback before, Callback after)
      : accumulator(torch::autograd::impl::grad_accumulator(parameter)) {
    accumulator->add_pre_hook(std::make_unique<PreHook>(std::move(before)));
    pre = accumulator->pre_hooks().back().get();
    post = accumulator->add_post_hook(std::make_unique<PostHook>(std::move(after)));
  }
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks() {
    std::erase_if(accumulator->pre_hooks(), [this](const auto& hook) { return hook.get() == pre; });
    accumulator->del_post_hook(post);
  }

  // Its type differs between versions of LibTorch.
  decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator;
  const void* pre = nullptr;
  std::uintptr_t post = 0;
};

std::shared_ptr<Gradient> Gradient::of(const at::Tensor& parameter, std::string name) {
  struct Registry {
    std::mutex mutex;
    std::unordered_map<const void*, std::weak_ptr<Gradient>> gradients;
  };
  static auto* const registry = new Registry;  // Never destroyed: optimizers may be static.
  const void* key = parameter.unsafeGetTensorImpl();
  const std::scoped_lock lock(registry->mutex);
  if (auto known = registry->gradients[key].lock()) return known;
  std::shared_ptr<Gradient> gradient(new Gradient(parameter, std::move(name)),
                                     [key](Gradient* dead) {
                                       {
                                         const std::scoped_lock erasing(registry->mutex);
                                         if (registry->gradients[key].expired())
                                           registry->gradients.erase(key);
                                       }
                                       delete dead;
                                     });
  registry->gradients[key] = gradient;
  return gradient;
}

Gradient::Gradient(at::Tensor parameter, std::string name)
    : parameter_(std::move(parameter)), name_(std::move(name)) {}

Gradient::~Gradient() = default;

void Gradient::watch() {
  if (!parameter_.requires_grad() || !parameter_.is_leaf()) return;
  // Moving a model to another device or dtype gives its parameters new accumulators.
  if (hooks_ &&
      hooks_->accumulator == torch::autograd::impl::try_get_grad_accumulator(parameter_)) {
    return;
  }
  hooks_ = std::make_unique<Hooks>(
      parameter_, [this] { before_accumulation(); }, [this] { after_accumulation(); });
}

void Gradient::before_accumulation() {
  const std::scoped_lock lock(mutex_);
  // Without a gradient, the model's own zero_grad() has run, and this pass starts afresh.
  const at::Tensor& gradient = parameter_.grad();
  if (snapshot_.values().defined() && gradient.defined() && !snapshot_.matches(gradient)) {
    edited_ = true;
  }
  snapshot_ = {};
  stale_ = handle_.has_value();
}

void Gradient::after_accumulation() {
  const std::scoped_lock lock(mutex_);
  if (!parameter_.grad().defined()) return;
  snapshot_ = Snapshot(parameter_.grad());
  if (++passes_ >= expected_passes_ && is_initialized()) send_locked();
}

void Gradient::forget() {
  const std::scoped_lock lock(mutex_);
  snapshot_ = {};
  stale_ = handle_.has_value();
  edited_ = false;
}

std::uint64_t Gradient::facts() {
  const std::scoped_lock lock(mutex_);
  const at::Tensor& gradient = parameter_.grad();
  if (snapshot_.values().defined() && !snapshot_.matches(gradient)) edited_ = true;
  const bool replaced = gradient.defined() && (!adopted_ || adopted_->_unsafe_get_target() !=
                                                                gradient.unsafeGetTensorImpl());
  return (gradient.defined() ? kPresent : 0) | (passes_ > 0 || replaced ? kFresh : 0) |
         (handle_ ? kSent : 0) | (stale_ ? kStale : 0) | (edited_ ? kEdited : 0);
}

void Gradient::send() {
  const std::scoped_lock lock(mutex_);
  send_locked();
}

void Gradient::send_locked() {
  if (handle_) return;
  at::Tensor input = snapshot_.values().defined() ? snapshot_.values() : parameter_.grad();
  if (!input.defined()) input = at::zeros(parameter_.sizes(), parameter_.options());
  at::Tensor output = std::exchange(spare_, {});
  if (output.defined() && !same_kind(output, input)) output.reset();
  handle_ = launch(Call::allreduce({.name = name_}), input, output, Mode::Speculative);
  stale_ = false;
}

void Gradient::wait() {
  std::unique_lock lock(mutex_);
  const std::optional<Handle> handle = std::exchange(handle_, std::nullopt);
  lock.unlock();
  if (handle) average_ = synchronize(*handle);
}

void Gradient::finish(bool adopt) {
  const std::scoped_lock lock(mutex_);
  const at::Tensor average = std::exchange(average_, {});
  at::Tensor before = std::exchange(snapshot_, {}).values();
  if (passes_ > 0) expected_passes_ = std::exchange(passes_, 0);
  stale_ = edited_ = false;
  if (!adopt || !average.defined()) return;
  take_over(average, std::move(before));
  adopted_.emplace(parameter_.grad().getIntrusivePtr());
}

void Gradient::take_over(const at::Tensor& average, at::Tensor before) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor& gradient = parameter_.mutable_grad();
  if (!gradient.defined()) {
    gradient = parameter_.is_contiguous() ? average : at::empty_like(parameter_).copy_(average);
    return;
  }
  // Either way the gradient stays the same tensor, so references to it and its views stay right.
  if (gradient.is_contiguous() && !gradient.is_conj() && !gradient.is_neg() &&
      owns_storage(gradient) && gradient.storage().use_count() == 1) {
    gradient.unsafeGetTensorImpl()->set_storage_keep_dtype(average.storage());
    // Fresh memory costs page faults on a CPU. A GPU's allocator keeps its blocks by itself.
    if (gradient.is_cpu()) spare_ = std::move(before);
  } else {
    before.reset();
    gradient.copy_(average);
  }
  gradient.unsafeGetTensorImpl()->bump_version();
}

}  // namespace halay::detail
