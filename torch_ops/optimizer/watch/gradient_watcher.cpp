#include "torch_ops/optimizer/watch/gradient_watcher.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>

#include "support/prefetch.h"
#include "support/text.h"
#include "torch_ops/ops/core/launch.h"

namespace halay::detail {
namespace {

bool is_cleared(const at::Tensor& gradient) {
  if (!gradient.defined()) return true;
  if (gradient.layout() != at::kStrided && !gradient.is_sparse()) return false;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return !(gradient.is_sparse() ? gradient._values() : gradient).any().item<bool>();
}

// NumPy and DLPack write without LibTorch's knowledge. NumPy leaves a storage that cannot be
// resized, and DLPack holds the tensor or its storage. Harmless views look the same as the latter.
bool may_have_foreign_alias(const at::Tensor& gradient) {
  if (!gradient.defined() || !gradient.is_cpu() || !has_memory(gradient)) return false;
  const std::size_t owners =
      gradient.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr ? 2 : 1;
  const c10::Storage& storage = gradient.storage();
  return !storage.resizable() || storage.use_count() > 1 || gradient.use_count() > owners;
}

// What the latest gradient that has been used in two steps has shown.
std::atomic<bool> loop_keeps_memory = false;

struct AllWatchers {
  static AllWatchers& get() {
    static auto* const instance = new AllWatchers;  // Never destroyed: parameters may be static.
    return *instance;
  }

  // A watcher may die in `visit`, which is thus called without the lock.
  void for_each(const auto& visit) {
    thread_local std::vector<std::shared_ptr<BackwardHooks>> spare;  // A commit allocates nothing.
    std::vector<std::shared_ptr<BackwardHooks>> living = std::move(spare);
    {
      const std::scoped_lock lock(mutex);
      for (GradientWatcher* each : all) {
        if (auto owner = each->weak_from_this().lock()) living.push_back(std::move(owner));
      }
    }
    for (const auto& each : living) visit(static_cast<GradientWatcher&>(*each));
    living.clear();
    spare = std::move(living);
  }

  std::mutex mutex;
  std::unordered_set<GradientWatcher*> all;
};

bool has_values_to_send(const at::Tensor& parameter) {
  return !GradientStatus::of(parameter).has(GradientStatus::kUnsupported) &&
         !is_cleared(parameter.grad());
}

}  // namespace

GradientWatcher::GradientWatcher() {
  const std::scoped_lock lock(AllWatchers::get().mutex);
  AllWatchers::get().all.insert(this);
}

GradientWatcher::~GradientWatcher() {
  const std::scoped_lock lock(AllWatchers::get().mutex);
  AllWatchers::get().all.erase(this);
}

std::shared_ptr<GradientWatcher> GradientWatcher::existing(const at::Tensor& parameter) {
  return std::static_pointer_cast<GradientWatcher>(find(parameter));
}

std::shared_ptr<GradientWatcher> GradientWatcher::of(const at::Tensor& parameter) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (auto known = existing(parameter)) return known;
  auto watcher = std::make_shared<GradientWatcher>();
  // A CUDA graph that was captured before now may be writing to it.
  watcher->keeps_memory_ = parameter.is_leaf() && parameter.grad().defined();
  watcher->install(parameter);
  return watcher;
}

// A zero that stayed where the loop leaves none would let momentum move an unused parameter.
void GradientWatcher::drop_gradient(const at::Tensor& parameter) {
  if (!parameter.is_leaf()) return;
  bool keeps_memory = false;
  if (const auto watcher = existing(parameter)) {
    {
      const std::scoped_lock lock(watcher->mutex_);
      const bool follows_others = watcher->starts_ < 2 && watcher->steps_.is_idle();
      watcher->keeps_memory_ |= follows_others && loop_keeps_memory && parameter.grad().defined();
      watcher->steps_.note_loss();
      watcher->habit_.note_loss();
      watcher->passes_ = 0;
      keeps_memory = watcher->keeps_memory_;
    }
    watcher->forget();
  }
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined()) return;
  if (keeps_memory && !gradient.requires_grad()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    gradient.zero_();
  } else {
    parameter.mutable_grad().reset();
  }
}

void GradientWatcher::drop_all_gradients() {
  AllWatchers::get().for_each([](const GradientWatcher& watcher) {
    const at::Tensor parameter = watcher.parameter();
    if (parameter.defined()) drop_gradient(parameter);
  });
}

void GradientWatcher::note_in_state() {
  const std::scoped_lock lock(mutex_);
  is_in_state_ = true;
  set_in_use(true);
}

std::optional<std::string> GradientWatcher::find_awaiting_step() {
  std::optional<std::string> name;
  AllWatchers::get().for_each([&name](GradientWatcher& watcher) {
    at::Tensor parameter;  // Released after the lock.
    const std::scoped_lock lock(watcher.mutex_);
    const auto plain = watcher.plain_optimizer_.lock();
    const bool is_distributed = !watcher.subscriptions_.empty();
    if (!is_distributed && !plain) return;
    const bool is_accumulating = watcher.steps_.is_accumulating();
    bool awaits_step = watcher.steps_.awaits_step();
    if (!is_accumulating && !awaits_step) return;
    parameter = watcher.parameter();
    if (!parameter.defined() || !parameter.grad().defined()) return;
    if (is_accumulating) {
      watcher.note_commit(parameter.grad());
      // After a commit that has left the gradient out, the next must not be put off.
      awaits_step = !watcher.is_in_state_ || (awaits_step && !watcher.habit_.is_broken());
    }
    if (!awaits_step || name || is_cleared(parameter.grad())) return;
    name = is_distributed ? "the gradient " + quote(watcher.subscriptions_.back().name)
                          : "a gradient of " + *plain;
  });
  return name;
}

void GradientWatcher::watch_for_plain(const at::Tensor& parameter,
                                      const std::shared_ptr<const std::string>& optimizer,
                                      bool has_stepped) {
  const std::scoped_lock lock(mutex_);
  plain_optimizer_ = optimizer;
  set_in_use(true);
  if (!has_stepped) return;
  if (habit_.has_met_commit()) detect_clearing(parameter);
  track_step(parameter);
  if (subscriptions_.empty()) passes_ = kept_passes_ = 0;
}

bool GradientWatcher::is_open() {
  const at::Tensor own = parameter();
  if (!own.defined()) return false;
  const std::scoped_lock lock(mutex_);
  if (!has_optimizer()) {
    if (!own.requires_grad() || !has_values_to_send(own)) {
      habit_.note_end(habit_.has_met_commit() && used_.has_moved(own));
      used_.note_clearing();
      return false;
    }
    if (!used_.is_used_up(own)) return true;
    habit_.note_end(/*was_used=*/true);
    return false;
  }
  if (!own.grad().defined()) return false;
  const bool has_passes =
      steps_.is_idle() ? used_.may_be_new(own.grad()) : steps_.is_accumulating();
  return has_passes && has_values_to_send(own);
}

bool GradientWatcher::needs_keeping() {
  return is_open() && is_kept(note_commit_of_open());
}

Need GradientWatcher::need() {
  if (is_open()) return note_commit_of_open();
  const at::Tensor own = parameter();
  return own.defined() && has_values_to_send(own) ? Need::Leftover : Need::NoValues;
}

Need GradientWatcher::note_commit_of_open() {
  const at::Tensor own = parameter();
  const std::scoped_lock lock(mutex_);
  note_commit(own.grad());
  const Need known = habit_.need();
  // The first commit may come only after many iterations.
  return known == Need::Unknown && steps_.is_left_over() ? Need::Leftover : known;
}

void GradientWatcher::resume_accumulation(const at::Tensor& parameter, const at::Tensor& values) {
  const std::scoped_lock lock(mutex_);
  at::Tensor& gradient = parameter.mutable_grad();
  if (values.is_sparse()) {
    gradient = values.clone();
  } else {
    if (!gradient.defined()) gradient = at::empty_like(parameter, values.options());
    gradient.copy_(values);
  }
  steps_.note_put_back();
  habit_.note_put_back();
  ++revision_;
}

void GradientWatcher::stand_by(const at::Tensor& parameter, const at::Tensor& joint) {
  const std::scoped_lock lock(mutex_);
  at::Tensor& gradient = parameter.mutable_grad();
  if (!gradient.defined())
    gradient = at::zeros_like(joint.is_sparse() ? joint : parameter, joint.options());
  standby_location_ = Location(gradient);
  standby_version_ = version_of(gradient);
}

bool GradientWatcher::is_standing_by() {
  const at::Tensor own = parameter();
  const std::scoped_lock lock(mutex_);
  return own.defined() && own.grad().defined() && standby_location_.is_of(own.grad()) &&
         standby_version_ == version_of(own.grad());
}

void GradientWatcher::subscribe(Listener& listener, std::string name, const Options& options) {
  const std::scoped_lock lock(mutex_);
  if (options.passes || reduction_ != options.reduction || subscriptions_.empty()) {
    fixed_passes_ = options.passes;
  }
  subscriptions_.push_back({&listener, std::move(name), options.reduction});
  reduction_ = options.reduction;
  edits_ = options.edits;
  copies_ = options.copies;
  is_mean_of_job_ = options.is_mean_of_job;
  if (std::exchange(job_, options.job) != options.job) epoch_ = {};
  set_in_use(true);
}

void GradientWatcher::unsubscribe(const Listener& listener) {
  const std::scoped_lock lock(mutex_);
  subscriptions_.erase(std::ranges::find(subscriptions_, &listener, &Subscription::listener));
  if (!subscriptions_.empty()) return;
  set_in_use(is_in_state_ || has_optimizer());
  edits_ = Edits::Allowed;
  reset_pass_state();
  passes_ = 0;
  passes_before_ = 1;
  result_ = Result::No;
  result_location_ = {};
  after_step_.clear();
}

void GradientWatcher::set_passes(std::optional<int> passes) {
  const std::scoped_lock lock(mutex_);
  fixed_passes_ = passes;
}

void GradientWatcher::reset_pass_state() {
  after_pass_.clear();
  edited_ = cleared_ = under_ddp_ = false;
  kept_passes_ = running_ = 0;
  expected_write_.reset();
  ++revision_;
}

void GradientWatcher::forget() {
  const std::scoped_lock lock(mutex_);
  steps_.note_clearing();
  habit_.note_end(/*was_used=*/false);
  used_.note_clearing();
  reset_pass_state();
  result_ = Result::No;
  after_step_.clear();
}

// A gradient that has been cleared, as by the model's own zero_grad(), is that of a dropped batch.
void GradientWatcher::detect_edits(const at::Tensor& gradient) {
  if (!after_pass_ || after_pass_.holds(gradient)) return;
  after_pass_.clear();
  ++revision_;
  cleared_ = is_cleared(gradient);
  edited_ = !cleared_;
}

// If the gradient still holds the last result, every rank would send that again. Dividing it by
// `copies_` makes it count once. It remains a result after an edit that backward then adds to, as
// when the user decays old gradients.
void GradientWatcher::keep_share_of_result(const at::Tensor& parameter, bool in_backward) {
  const Result result = std::exchange(result_, Result::No);
  if (result == Result::No) return;
  const at::Tensor& gradient = parameter.grad();
  const double copies = copies_;
  const bool in_place = result_location_.is_of(gradient);
  const bool is_own = result == Result::UnlessWritten &&
                      (!in_place || (!in_backward && after_step_ && !after_step_.holds(gradient)));
  after_step_.clear();
  if (is_own || copies == 1 || !gradient.defined()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (in_place) {
    gradient.div_(copies);
  } else {
    parameter.mutable_grad() = gradient.clone().div_(copies);  // It may be in use elsewhere.
  }
  ++revision_;
}

// The model's own zero_grad() shows only at the next pass or step. Reading the values would wait
// for a GPU, so that is done only in an elastic job, and if something has written to them.
void GradientWatcher::detect_clearing(const at::Tensor& parameter) {
  const at::Tensor& gradient = parameter.grad();
  const bool has_met_commit = habit_.has_met_commit();
  const bool is_of_interest = has_met_commit || (is_in_state_ && steps_.is_passed_over());
  if (!gradient.defined() ||
      (is_of_interest && version_of(gradient) != last_version_ && is_cleared(gradient))) {
    steps_.note_clearing();
    habit_.note_end(has_met_commit && used_.has_moved(parameter));
  }
}

void GradientWatcher::track_pass(const at::Tensor& parameter) {
  detect_clearing(parameter);
  habit_.note_pass();
  if (has_optimizer()) {
    steps_.note_pass();
    used_.note_pass();
  } else {
    used_.note_pass_without_optimizer(parameter);
  }
}

// No hook runs after the pass of a parameter without an optimizer.
void GradientWatcher::note_commit(const at::Tensor& gradient) {
  if (!has_optimizer() && !habit_.has_met_commit()) last_version_ = version_of(gradient);
  habit_.note_commit();
}

void GradientWatcher::track_step(const at::Tensor& parameter) {
  steps_.note_step();
  habit_.note_end(/*was_used=*/true);
  if (is_in_state_ && !is_capturing(parameter.device())) used_.note_step(parameter.grad());
}

void GradientWatcher::begin_pass(const at::Tensor& parameter) {
  track_pass(parameter);
  if (passes_ == 0 && result_ != Result::UntilStep) {
    keeps_memory_ = parameter.grad().defined();
    if (++starts_ > 1) loop_keeps_memory.store(keeps_memory_, std::memory_order_relaxed);
  }
  keep_share_of_result(parameter, /*in_backward=*/true);
  detect_edits(parameter.grad());
  after_pass_.clear();
  if (std::exchange(cleared_, false) || !parameter.grad().defined()) {
    edited_ = false;
    kept_passes_ = 0;
  }
}

void GradientWatcher::before_accumulation(const at::Tensor& parameter) {
  prefetch(*this);
  const std::scoped_lock lock(mutex_);
  // Nothing of Halay's may become part of a CUDA graph, whose replays no hook sees.
  if (is_capturing(parameter.device())) {
    keeps_memory_ = true;
    used_.note_capture();
    habit_.note_loss();
    reset_pass_state();
    result_ = Result::No;
    result_location_ = {};
    after_step_.clear();
    return;
  }
  if (!has_optimizer()) {
    if (is_in_state_) track_pass(parameter);
    return;
  }
  if (running_ == 0) {
    begin_pass(parameter);
    has_alias_ = may_have_foreign_alias(parameter.grad());
    expected_write_ = WriteMark::expect_write(parameter.grad());
  }
  ++running_;
  ++revision_;
  ++passes_;
  ++kept_passes_;
}

std::atomic<std::uint64_t>& GradientWatcher::arrivals() {
  static std::atomic<std::uint64_t> count = 0;
  return count;
}

void GradientWatcher::after_accumulation(const at::Tensor& parameter, bool has_ddp_hook) {
  const std::scoped_lock lock(mutex_);
  if (running_ == 0) return;
  if (--running_ > 0) return;
  expected_write_.reset();
  under_ddp_ = has_ddp_hook;
  const at::Tensor& gradient = parameter.grad();
  if (!gradient.defined() || under_ddp_) return;
  last_version_ = version_of(gradient);
  arrival_ = ++arrivals();
  task_ = torch::autograd::get_current_graph_task_id();
  const bool is_last = fixed_passes_ ? kept_passes_ >= *fixed_passes_ : passes_ >= passes_before_;
  const bool may_edit = edits_ == Edits::Allowed ||
                        (edits_ == Edits::AllowedBetweenPasses && fixed_passes_ && !is_last);
  if (!may_edit) after_pass_.set(gradient);
  if (notify_listeners(parameter, is_last) && has_alias_) after_pass_.save();
}

void GradientWatcher::before_unseen_pass(const at::Tensor& parameter) {
  const std::scoped_lock lock(mutex_);
  if (!has_optimizer()) {
    if (is_in_state_) track_pass(parameter);
    return;
  }
  begin_pass(parameter);
  ++revision_;
  ++passes_;
  ++kept_passes_;
  notify_listeners(parameter, /*is_last=*/false);
}

bool GradientWatcher::notify_listeners(const at::Tensor& parameter, bool is_last) const {
  bool is_copied = false;
  for (const auto& [listener, name, reduction] : subscriptions_) {
    if (reduction != reduction_) continue;
    is_copied |= listener->on_pass(
        {*this, parameter, name, passes_, passes_before_, is_last, revision_, epoch_});
  }
  return is_copied;
}

GradientWatcher::Observation GradientWatcher::observe(const at::Tensor& parameter) {
  const std::scoped_lock lock(mutex_);
  const at::Tensor& gradient = parameter.grad();
  if (habit_.has_met_commit()) detect_clearing(parameter);
  detect_edits(gradient);
  Observation seen{GradientStatus::of(parameter), revision_, passes_ > 0 ? arrival_ : 0, {}, {}};
  if (passes_ > 0 || (gradient.defined() && !result_location_.is_of(gradient))) {
    seen.status.add(GradientStatus::kFresh);
  }
  if (edited_) seen.status.add(GradientStatus::kEdited);
  if (under_ddp_) seen.status.add(GradientStatus::kUnderDdp);
  if (after_pass_) seen.untouched_since = task_;
  if (cleared_) seen.cleared_since = task_;
  seen.holds_pass = kept_passes_ > 0 && !cleared_;
  return seen;
}

std::uint64_t GradientWatcher::begin_exchange(const at::Tensor& parameter) {
  const std::scoped_lock lock(mutex_);
  after_pass_.clear();
  keep_share_of_result(parameter, /*in_backward=*/false);
  return revision_;
}

void GradientWatcher::end_exchange(const at::Tensor& parameter, bool has_result,
                                   std::uint64_t joins, bool is_before_closure) {
  const std::scoped_lock lock(mutex_);
  // A rank that is alone has not observed the gradient.
  if (!has_result && habit_.has_met_commit()) detect_clearing(parameter);
  if (!is_before_closure) {
    steps_.note_exchange();
    habit_.note_end(/*was_used=*/true);
  }
  epoch_ = {joins, epoch_.joins == joins ? epoch_.exchanges + 1 : 1};
  reset_pass_state();
  const int passes = std::exchange(passes_, 0);
  if (passes > 0) passes_before_ = passes;
  if (!has_result) return;
  result_ = Result::UntilStep;
  result_was_seen_ = passes > 0;
  const at::Tensor& gradient = parameter.grad();
  result_location_ = Location(gradient);
  if (!gradient.is_inference()) gradient.unsafeGetTensorImpl()->bump_version();
}

void GradientWatcher::note_step(const at::Tensor& parameter, bool was_used) {
  const std::scoped_lock lock(mutex_);
  if (was_used) track_step(parameter);
  if (result_ != Result::UntilStep) return;
  result_ = Result::UnlessWritten;
  if (copies_ == 1 || !parameter.grad().defined()) return;
  if (was_used) result_location_ = Location(parameter.grad());
  after_step_.set(parameter.grad());
  // What no hook saw may come again unseen, from a CUDA graph or through a pointer.
  if (!result_was_seen_) after_step_.save();
}

}  // namespace halay::detail
