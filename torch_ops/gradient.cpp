#include "torch_ops/gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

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

bool is_only_user_of_storage(const at::Tensor& tensor) {
  return owns_storage(tensor) && tensor.storage().use_count() == 1;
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

std::shared_ptr<Gradient> Gradient::of(const at::Tensor& parameter, std::string name,
                                       std::shared_ptr<Overlap> overlap) {
  struct Registry {
    std::mutex mutex;
    std::unordered_map<const void*, std::weak_ptr<Gradient>> gradients;
  };
  static auto* const registry = new Registry;  // Never destroyed: optimizers may be static.
  const void* key = parameter.unsafeGetTensorImpl();
  const std::scoped_lock lock(registry->mutex);
  if (auto known = registry->gradients[key].lock()) return known;
  std::shared_ptr<Gradient> gradient(new Gradient(parameter, std::move(name), std::move(overlap)),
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

Gradient::Gradient(at::Tensor parameter, std::string name, std::shared_ptr<Overlap> overlap)
    : parameter_(std::move(parameter)),
      overlap_(std::move(overlap)),
      call_(Call::allreduce({.name = std::move(name)})) {}

Gradient::~Gradient() {
  overlap_->release(reserved_);
}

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
  if (snapshot_ && parameter_.grad().defined() && !snapshot_.matches(parameter_.grad())) {
    edited_ = true;
  }
  snapshot_ = {};
  stale_ = work_.has_value();
}

void Gradient::after_accumulation() {
  const std::scoped_lock lock(mutex_);
  const at::Tensor& gradient = parameter_.grad();
  if (!gradient.defined()) return;
  if (gradient.layout() != at::kStrided) describe(gradient, call_);  // Which refuses it.
  snapshot_ = Snapshot(gradient);
  const bool last_pass = ++passes_ >= expected_passes_;
  if (!last_pass || work_ || !is_initialized()) return;
  if (overlap_->admits(gradient.nbytes(), gradient.is_cpu(), reserved_)) send_early(gradient);
}

void Gradient::forget() {
  const std::scoped_lock lock(mutex_);
  snapshot_ = {};
  stale_ = work_.has_value();
  edited_ = false;
}

std::uint64_t Gradient::facts() {
  const std::scoped_lock lock(mutex_);
  const at::Tensor& gradient = parameter_.grad();
  if (snapshot_ && !snapshot_.matches(gradient)) edited_ = true;
  const bool replaced = gradient.defined() && (!adopted_ || adopted_->_unsafe_get_target() !=
                                                                gradient.unsafeGetTensorImpl());
  return (gradient.defined() ? kPresent : 0) | (passes_ > 0 || replaced ? kFresh : 0) |
         (work_ ? kSent : 0) | (stale_ ? kStale : 0) | (edited_ ? kEdited : 0);
}

void Gradient::send_early(const at::Tensor& gradient) {
  describe(gradient, call_);
  call_.speculative = true;
  if (!is_plain(gradient)) {
    const at::Tensor copy = plain_copy(gradient);
    average_ = copy.storage();
    return submit_in_place(copy);
  }
  const c10::Storage& own = snapshot_.bytes();
  average_ = std::exchange(spare_, {});
  if (!average_ || average_.nbytes() != own.nbytes() || average_.device() != own.device()) {
    average_ = at::empty_like(gradient).storage();
  }
  submit(gradient, {own, average_}, own.data(), average_.mutable_data());
}

void Gradient::send(bool final) {
  const std::scoped_lock lock(mutex_);
  if (work_) return;
  describe(like(), call_);
  call_.speculative = false;
  const at::Tensor& gradient = parameter_.grad();
  if (final && may_overwrite() && is_plain(gradient)) return submit_in_place(overwritten());
  const at::Tensor values = gradient.defined()
                                ? plain_copy(gradient)
                                : at::zeros(parameter_.sizes(), parameter_.options());
  average_ = values.storage();
  submit_in_place(values);
}

Part Gradient::as_part() {
  const std::scoped_lock lock(mutex_);
  if (!may_overwrite()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const at::Tensor& gradient = parameter_.grad();
    average_ = {};
    stand_in_ = at::empty_like(like());
    gradient.defined() ? stand_in_.copy_(gradient) : stand_in_.zero_();
  }
  void* data = (stand_in_.defined() ? stand_in_ : overwritten()).mutable_data_ptr();
  return {call_.name, like().sizes(), data, data};
}

// Gradients can share memory, as those of `a` and `b` do after (a.view(n) + b.view(n)).backward().
// Averaging one in place would then change the other's input.
bool Gradient::may_overwrite() const {
  const at::Tensor& gradient = parameter_.grad();
  return gradient.defined() && gradient.use_count() == 1 && is_only_user_of_storage(gradient) &&
         !gradient.is_conj() && !gradient.is_neg() && !gradient._is_zerotensor();
}

const at::Tensor& Gradient::overwritten() {
  snapshot_ = {};  // Or else the write would copy.
  average_ = {};
  return parameter_.grad();
}

void Gradient::submit_in_place(const at::Tensor& tensor) {
  void* data = tensor.mutable_data_ptr();
  submit(tensor, {tensor.storage()}, data, data);
}

void Gradient::submit(const at::Tensor& like, Buffers buffers, const void* input, void* output) {
  // The call only borrows the owner, so that it keeps no memory once the op is over.
  const auto give_back = c10::make_scope_exit([this] { call_.owner.reset(); });
  call_.owner = std::make_shared<Buffers>(std::move(buffers));
  call_.input = input;
  call_.output = output;
  call_.stream = current_stream(like.device());
  work_ = runtime().submit(call_);
  stale_ = false;
}

void Gradient::wait() {
  std::unique_lock lock(mutex_);
  std::optional<Work> work = std::exchange(work_, std::nullopt);
  lock.unlock();
  if (work) work->wait(current_stream(parameter_.device()));
}

void Gradient::finish(bool adopt) {
  const std::scoped_lock lock(mutex_);
  c10::Storage average = std::exchange(average_, {});
  const at::Tensor stand_in = std::exchange(stand_in_, {});
  Snapshot before = std::exchange(snapshot_, {});
  if (passes_ > 0) expected_passes_ = std::exchange(passes_, 0);
  stale_ = edited_ = false;
  if (reserved_ > 0 && !overlap_->is_on()) {
    overlap_->release(std::exchange(reserved_, 0));
    spare_ = {};
  }
  if (!adopt) return;
  if (average) {
    use_on_current_stream(average);  // A hook may have allocated it, on the accumulator's.
    take_over(std::move(average), std::move(before));
  } else if (stand_in.defined()) {
    before = {};
    assign(stand_in);
  }
  at::TensorImpl& gradient = *parameter_.grad().unsafeGetTensorImpl();
  if (!gradient.is_inference()) gradient.bump_version();
  adopted_.emplace(parameter_.grad().getIntrusivePtr());
}

void Gradient::take_over(c10::Storage average, Snapshot before) {
  at::Tensor& gradient = parameter_.mutable_grad();
  // Where there is a gradient, it stays the same tensor, so references to it and its views stay
  // right.
  if (gradient.defined() && is_plain(gradient) && is_only_user_of_storage(gradient)) {
    gradient.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(average));
    // Fresh memory costs page faults on a CPU. A GPU's allocator keeps its blocks by itself.
    if (gradient.is_cpu() && reserved_ > 0) spare_ = std::move(before).release();
    return;
  }
  before = {};  // Or else the write would copy.
  assign(tensor_on(average, like().sizes(), like().scalar_type()));
}

void Gradient::assign(const at::Tensor& values) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor& gradient = parameter_.mutable_grad();
  if (gradient.defined()) {
    gradient.copy_(values);
  } else {
    gradient = values.strides() == parameter_.strides() ? values
                                                        : at::empty_like(parameter_).copy_(values);
  }
}

}  // namespace halay::detail
