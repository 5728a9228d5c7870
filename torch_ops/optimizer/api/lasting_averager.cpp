#include "torch_ops/optimizer/api/lasting_averager.h"

#include <halay/hooks.h>
#include <halay/rounds.h>

#include <mutex>
#include <vector>

#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/optimizer/low_rank/low_rank_state.h"

namespace halay::detail {
namespace {

struct LivingAveragers {
  static LivingAveragers& get() {
    static auto* const instance = new LivingAveragers;  // Never destroyed: they may be static.
    return *instance;
  }

  std::recursive_mutex mutex;         // Python's collector may destroy an optimizer at any time.
  std::vector<LastingAverager*> all;  // The oldest first.
};

[[maybe_unused]] const bool init_hook_is_set = []() noexcept {
  set_after_init(LastingAverager::renew_all);
  return true;
}();

}  // namespace

LastingAverager::LastingAverager(LocalOptimizer& optimizer, const OptimizerOptions& options,
                                 Codec codec)
    : optimizer_(optimizer), settings_(options), codec_(std::move(codec)) {
  ProcessSet& set = settings_.options.process_set;
  if (set.id() == 0) set = global_process_set;  // Which is that of every job.
  if (options.compression.kind == Compression::LowRank) {
    if (elastic::is_elastic_job()) refuse_elastic_low_rank();
    if (optimizer.class_name() == "LBFGS") {
      throw Error(ErrorCode::InvalidArgument,
                  "LBFGS cannot use power_sgd, since it needs the exact gradient of each point");
    }
    settings_.low_rank = std::make_shared<LowRankState>(options.compression.options);
  }
  // A survivor may have made earlier what a newcomer makes now.
  start(runtime(), elastic::is_elastic_job() ? Numbering::AtFirstVote : Numbering::AtOnce);
  LivingAveragers& living = LivingAveragers::get();
  const std::scoped_lock lock(living.mutex);
  living.all.push_back(this);
}

LastingAverager::~LastingAverager() {
  LivingAveragers& living = LivingAveragers::get();
  const std::scoped_lock lock(living.mutex);
  std::erase(living.all, this);
}

void LastingAverager::start(Runtime& runtime, Numbering numbering) {
  averager_.emplace(runtime, optimizer_, settings_, codec_, numbering);
  if (elastic::is_elastic_job()) averager_->watch_also_alone();
}

void LastingAverager::stop() {
  averager_.reset();
  std::vector<const at::Tensor*> parameters;
  optimizer_.list_parameters(parameters);
  for (const at::Tensor* parameter : parameters) GradientWatcher::drop_gradient(*parameter);
  optimizer_.forget_step();
}

// All stop before any starts, since a watcher forgets its past only with its last listener. They
// start in the order of their age, so that the same one has a parameter that several share.
void LastingAverager::renew_all(Runtime& runtime) {
  std::vector<std::pair<LastingAverager*, std::shared_ptr<const void>>> held;
  LivingAveragers& living = LivingAveragers::get();
  const std::scoped_lock lock(living.mutex);
  for (LastingAverager* each : std::vector(living.all)) {
    if (std::ranges::find(living.all, each) == living.all.end()) continue;
    if (auto owner = each->optimizer_.keep_alive()) held.emplace_back(each, std::move(owner));
  }
  // An optimizer that nobody uses any more must not make init() fail. One that is used tries again.
  FirstError ignored;
  for (const auto& each : held) ignored.attempt([&] { each.first->stop(); });
  // The training function may have made an optimizer, which the failure has destroyed.
  if (elastic::is_elastic_job()) GradientWatcher::drop_all_gradients();
  for (const auto& each : held) {
    ignored.attempt([&] { each.first->start(runtime, Numbering::AtFirstVote); });
  }
}

Averager& LastingAverager::current() {
  if (averager_) return *averager_;
  if (settings_.options.process_set.id() < 0) {
    throw Error(ErrorCode::InvalidUsage,
                "the process set of this distributed optimizer belongs to a job that has been shut "
                "down. Add the set again, and make a new optimizer for it.");
  }
  start(runtime(), Numbering::AtFirstVote);
  return *averager_;
}

void LastingAverager::forget() {
  if (averager_) averager_->forget();
}

void LastingAverager::set_passes(std::optional<int> passes) {
  settings_.set_passes(passes);
  if (averager_) averager_->set_passes(passes);
}

at::Tensor LastingAverager::step(const Averager::Update& update, const Averager::Closure& closure) {
  return current().step(update, closure);
}

at::Tensor LastingAverager::step_without_synchronize(const Averager::Update& update,
                                                     const Averager::Closure& closure) {
  return averager_ ? averager_->step_without_synchronize(update, closure) : update(closure);
}

}  // namespace halay::detail
