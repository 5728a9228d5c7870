#include "torch_ops/gradient.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_map>

#include "runtime/common/text.h"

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

std::uint32_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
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
                                       const std::shared_ptr<const Recipe>& recipe,
                                       std::shared_ptr<Overlap> overlap) {
  struct Registry {
    std::mutex mutex;
    std::unordered_map<const void*, std::weak_ptr<Gradient>> gradients;
  };
  static auto* const registry = new Registry;  // Never destroyed: optimizers may be static.
  const void* key = parameter.unsafeGetTensorImpl();
  std::shared_ptr<Gradient> known;  // Before the lock, which its deleter takes.
  const std::scoped_lock lock(registry->mutex);
  known = registry->gradients[key].lock();
  if (known && known->recipe_->checksum() == recipe->checksum()) {
    if (recipe->passes) known->expect_passes(recipe->passes);
    return known;
  }
  if (known) {
    known->hooks_.reset();
    known->superseded_ = true;
  }
  std::shared_ptr<Gradient> gradient(
      new Gradient(parameter, std::move(name), recipe, std::move(overlap)), [key](Gradient* dead) {
        {
          const std::scoped_lock erasing(registry->mutex);
          if (registry->gradients[key].expired()) registry->gradients.erase(key);
        }
        delete dead;
      });
  registry->gradients[key] = gradient;
  return gradient;
}

Gradient::Gradient(at::Tensor parameter, std::string name, std::shared_ptr<const Recipe> recipe,
                   std::shared_ptr<Overlap> overlap)
    : parameter_(std::move(parameter)),
      recipe_(std::move(recipe)),
      overlap_(std::move(overlap)),
      call_(Collective::Allreduce, recipe_->named(std::move(name))),
      fixed_passes_(recipe_->passes),
      expected_passes_(fixed_passes_.value_or(1)),
      voters_(recipe_->ranks) {}

Gradient::~Gradient() {
  overlap_->release(reserved_);
}

void Gradient::watch() {
  if (superseded_) {
    throw Error(ErrorCode::InvalidUsage,
                concat("a later DistributedOptimizer reduces ", quote(name()),
                       " with other options. Optimizers that share a parameter need the same."));
  }
  if (!parameter_.requires_grad() || !parameter_.is_leaf() || call_.signature.op == Adasum) return;
  // Moving a model to another device or dtype gives its parameters new accumulators.
  if (hooks_ &&
      hooks_->accumulator == torch::autograd::impl::try_get_grad_accumulator(parameter_)) {
    return;
  }
  hooks_ = std::make_unique<Hooks>(
      parameter_, [this] { before_accumulation(); }, [this] { after_accumulation(); });
}

void Gradient::leave_with(std::shared_ptr<std::atomic<int>> missing) {
  const std::scoped_lock lock(mutex_);
  missing_in_group_ = std::move(missing);
}

void Gradient::expect_passes(std::optional<int> passes) {
  const std::scoped_lock lock(mutex_);
  fixed_passes_ = passes;
  expected_passes_ = passes.value_or(expected_passes_);
}

void Gradient::note_voters(int count) {
  const std::scoped_lock lock(mutex_);
  voters_ = count;
}

void Gradient::note_step() {
  const std::scoped_lock lock(mutex_);
  if (reduced_ != Reduced::UntilStep) return;
  reduced_ = Reduced::UnlessWritten;
  version_after_step_ = version_of(parameter_.grad());
  // A write through `data` has no version. It matters only where share_out() would divide.
  if (copies() != 1 && is_dense() && !parameter_.grad().is_inference())
    after_step_ = Snapshot(parameter_.grad());
}

double Gradient::copies() const {
  return static_cast<double>(voters_) / (call_.signature.op == Sum ? 1 : recipe_->ranks);
}

bool Gradient::is_adopted() const {
  return adopted_ && adopted_->_unsafe_get_target() == parameter_.grad().unsafeGetTensorImpl();
}

// The op ran while other ranks stood in, so its result is of no use, and nobody waits for it.
void Gradient::drop_if_joined() {
  if (!work_ || !is_initialized() || joins_when_sent_ == runtime().joins()) return;
  work_.reset();
  stale_ = false;
}

// A result that is reduced again must count once, so each rank keeps only its share. A write that
// backward adds to, such as a decay, leaves it a result.
void Gradient::share_out(bool in_backward) {
  const Reduced reduced = std::exchange(reduced_, Reduced::No);
  const at::Tensor& gradient = parameter_.grad();
  Snapshot after_step = std::exchange(after_step_, {});
  if (reduced == Reduced::No || copies() == 1 || !gradient.defined()) return;
  const bool written =
      !is_adopted() || (!in_backward && (version_of(gradient) != version_after_step_ ||
                                         (after_step && !after_step.matches(gradient))));
  if (reduced == Reduced::UnlessWritten && written) return;
  after_step = {};  // Or else the write would copy.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  // A tensor that the user assigned may be in use elsewhere.
  is_adopted() ? void(gradient.div_(copies()))
               : void(parameter_.mutable_grad() = gradient.clone().div_(copies()));
}

void Gradient::before_accumulation() {
  const std::scoped_lock lock(mutex_);
  drop_if_joined();
  share_out(/*in_backward=*/true);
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
  if (!is_dense() && !gradient.is_sparse()) describe(gradient, call_);  // Which refuses it.
  const bool last_pass = ++passes_ >= expected_passes_;
  if (last_pass || !fixed_passes_ || !recipe_->edits_between_passes) snapshot_ = Snapshot(gradient);
  if (!last_pass) return;
  call_.more_follows = missing_in_group_ && --*std::exchange(missing_in_group_, {}) > 0;
  if (work_ || !is_dense() || !is_initialized() || recipe_->reduction.process_set.id() < 0) return;
  if (overlap_->admits(gradient.nbytes(), gradient.is_cpu(), reserved_)) send_early(gradient);
}

void Gradient::forget() {
  const std::scoped_lock lock(mutex_);
  snapshot_ = {};
  after_step_ = {};
  stale_ = work_.has_value();
  edited_ = false;
  reduced_ = Reduced::No;
}

std::uint64_t Gradient::facts() {
  const std::scoped_lock lock(mutex_);
  drop_if_joined();
  const at::Tensor& gradient = parameter_.grad();
  if (snapshot_ && !snapshot_.matches(gradient)) edited_ = true;
  const bool replaced = gradient.defined() && !is_adopted();
  const std::uint64_t sparse_dim =
      gradient.defined() && gradient.is_sparse() ? gradient.sparse_dim() : 0;
  return (gradient.defined() ? kPresent : 0) | (passes_ > 0 || replaced ? kFresh : 0) |
         (work_ ? kSent : 0) | (stale_ ? kStale : 0) | (edited_ ? kEdited : 0) |
         (parameter_.requires_grad() ? kTrainable : 0) | (is_dense() ? kDense : 0) |
         sparse_dim << kSparseShift;
}

void Gradient::send_early(const at::Tensor& gradient) {
  describe(gradient, call_);
  call_.speculative = true;
  if (!is_plain(gradient) || is_compressed()) return send_copy();
  stand_in_.reset();
  const c10::Storage& own = snapshot_.bytes();
  average_ = std::exchange(spare_, {});
  if (!average_ || average_.nbytes() != own.nbytes() || average_.device() != own.device()) {
    average_ = at::empty_like(gradient).storage();
  }
  submit(gradient, {own, average_}, own.data(), average_.mutable_data());
}

at::Tensor Gradient::filled(at::Tensor buffer) const {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor& gradient = parameter_.grad();
  return gradient.defined() ? buffer.copy_(is_dense() ? gradient : gradient.to_dense())
                            : buffer.zero_();
}

void Gradient::send_copy() {
  const at::Tensor values = filled(at::empty(like().sizes(), like().options().dtype(wire_type())));
  average_ = is_compressed() ? c10::Storage() : values.storage();
  stand_in_ = is_compressed() ? values : at::Tensor();
  submit_in_place(values);
}

void Gradient::send(bool final) {
  const std::scoped_lock lock(mutex_);
  if (work_) return;
  share_out(/*in_backward=*/false);
  describe(like(), call_);
  call_.speculative = call_.more_follows = false;
  final&& may_overwrite() && is_plain(parameter_.grad()) ? submit_in_place(overwritten())
                                                         : send_copy();
}

void Gradient::send_sparse(std::uint64_t facts) {
  const std::scoped_lock lock(mutex_);
  share_out(/*in_backward=*/false);
  average_ = {};
  at::Tensor gradient = parameter_.grad();
  if (!gradient.defined()) {
    // Ranks that differ in it get a Mismatch.
    const std::int64_t sparse_dim =
        std::min<std::int64_t>(static_cast<std::int64_t>(facts >> kSparseShift), parameter_.dim());
    at::DimVector sizes{0};
    sizes.append(parameter_.sizes().begin() + sparse_dim, parameter_.sizes().end());
    const at::TensorOptions dense = parameter_.options().layout(at::kStrided);
    gradient = at::_sparse_coo_tensor_unsafe(at::empty({sparse_dim, 0}, dense.dtype(at::kLong)),
                                             at::empty(sizes, dense), parameter_.sizes(),
                                             dense.layout(at::kSparse));
  }
  const at::NoGradGuard no_grad;
  // Or else the entries of a gradient that is kept would multiply by the ranks in each step.
  sparse_work_ = sparse_allreduce_async(
      gradient.coalesce(),
      {call_.name + ".sparse", call_.signature.op, recipe_->reduction.process_set});
}

Part Gradient::as_part() {
  const std::scoped_lock lock(mutex_);
  share_out(/*in_backward=*/false);
  if (may_overwrite()) {
    overwritten();
  } else {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    average_ = {};
    stand_in_ = filled(at::empty_like(like(), wire_type()));
  }
  void* data = (stand_in_.defined() ? stand_in_ : parameter_.grad()).mutable_data_ptr();
  return {call_.name, like().sizes(), data, data};
}

// Gradients can share memory, as those of `a` and `b` do after (a.view(n) + b.view(n)).backward().
// Averaging one in place would then change the other's input.
bool Gradient::may_overwrite() const {
  const at::Tensor& gradient = parameter_.grad();
  return is_dense() && !is_compressed() && gradient.use_count() == 1 &&
         is_only_user_of_storage(gradient) && !gradient.is_conj() && !gradient.is_neg() &&
         !gradient._is_zerotensor();
}

const at::Tensor& Gradient::overwritten() {
  snapshot_ = {};  // Or else the write would copy.
  average_ = {};
  stand_in_.reset();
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
  joins_when_sent_ = runtime().joins();
  work_ = runtime().submit(call_);
  stale_ = false;
}

void Gradient::wait() {
  std::unique_lock lock(mutex_);
  std::optional<Work> work = std::exchange(work_, std::nullopt);
  const auto sparse_work = std::exchange(sparse_work_, std::nullopt);
  lock.unlock();
  if (work) work->wait(current_stream(parameter_.device()));
  if (!sparse_work) return;
  at::Tensor result = synchronize(*sparse_work);
  lock.lock();
  stand_in_ = std::move(result);
}

void Gradient::finish(bool adopt, std::uint64_t facts) {
  const std::scoped_lock lock(mutex_);
  c10::Storage average = std::exchange(average_, {});
  const at::Tensor stand_in = std::exchange(stand_in_, {});
  Snapshot before = std::exchange(snapshot_, {});
  if (passes_ > 0) expected_passes_ = fixed_passes_.value_or(passes_);
  passes_ = 0;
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
    if (!stand_in.is_sparse()) use_on_current_stream(stand_in.storage());
    assign(stand_in);
  }
  if ((facts & kDense) == 0 && is_dense()) {
    parameter_.mutable_grad() =
        parameter_.grad().to_sparse(static_cast<std::int64_t>(facts >> kSparseShift));
  }
  reduced_ = Reduced::UntilStep;
  at::TensorImpl& gradient = *parameter_.grad().unsafeGetTensorImpl();
  if (!gradient.is_inference()) gradient.bump_version();
  adopted_.emplace(parameter_.grad().getIntrusivePtr());
}

void Gradient::take_over(c10::Storage average, Snapshot before) {
  at::Tensor& gradient = parameter_.mutable_grad();
  // Where there is a gradient, it stays the same tensor, so references to it and its views stay
  // right.
  if (is_dense() && is_plain(gradient) && is_only_user_of_storage(gradient)) {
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
  if (values.is_sparse() || (!is_dense() && values.strides() == parameter_.strides() &&
                             values.dtype() == parameter_.dtype())) {
    gradient = values;
    return;
  }
  if (!is_dense()) gradient = at::empty_like(parameter_);
  gradient.copy_(values);
}

}  // namespace halay::detail
