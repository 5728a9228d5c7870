#include "torch_ops/optimizer/step/averager.h"

#include <halay/hooks.h>

#include <climits>

#include "support/text.h"
#include "timeline/record/stages.h"
#include "torch_ops/ops/core/error_translator.h"
#include "torch_ops/ops/core/first_error.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/low_rank/low_rank_exchange.h"
#include "torch_ops/optimizer/shard/sharded_exchange.h"
#include "torch_ops/optimizer/step/description.h"

namespace halay::detail {
namespace {

using timeline::InStage;
using timeline::Stage;

std::unique_ptr<Exchange> make_exchange(const OptimizerContext& context, LocalOptimizer& optimizer,
                                        Codec codec) {
  if (context.options.sharded) return make_sharded_exchange(context, optimizer);
  if (context.options.op == Adasum) return make_adasum_exchange(context);
  if (context.low_rank) return make_low_rank_exchange(context);
  return codec ? make_codec_exchange(context, std::move(codec)) : make_allreduce_exchange(context);
}

// Shows `step` in the timeline, where it ends the training step.
at::Tensor as_update(const Averager::Closure& closure, const auto& step) {
  if (!timeline::records_stages()) return step(closure);
  const InStage update(Stage::Update);
  const Averager::Closure watched = [&closure] {
    const InStage outside(Stage::Other);
    return closure();
  };
  at::Tensor loss = step(closure ? watched : closure);
  timeline::end_step(timeline::StepEnd::ByOptimizer);
  return loss;
}

}  // namespace

Averager::Averager(Runtime& runtime, LocalOptimizer& optimizer, const OptimizerSettings& settings,
                   Codec codec, Numbering numbering)
    : context_(runtime, settings, optimizer, numbering),
      optimizer_(optimizer),
      alone_(context_.ranks == 1 || !context_.is_member()),
      exchange_(make_exchange(context_, optimizer, std::move(codec))),
      checksum_(mix(context_.checksum(), hash_of(exchange_->kind()))),
      reduction_(mix(checksum_, context_.job)),
      monitor_(context_, optimizer),
      probe_(context_),
      parameters_(optimizer, *this, context_.suffix),
      voters_(context_.ranks) {
  if (alone_) return;
  updated_parameters();
  if (context_.options.check_replicas) {
    join_sync_.emplace(context_, optimizer, [this] { return updated_parameters(); });
  }
}

void Averager::watch_also_alone() {
  if (context_.runtime.place().size > 1) return;
  watches_alone_ = true;
  updated_parameters();
}

double Averager::copies() const {
  return static_cast<double>(voters_) / (context_.options.op == Sum ? 1 : context_.ranks);
}

void Averager::describe_in_timeline(std::span<const Parameter> parameters) const {
  if (!timeline::records_stages()) return;
  timeline::note_optimizer(context_.suffix, [&] {
    return describe_optimizer(context_, optimizer_, *exchange_, parameters);
  });
}

std::span<Parameter> Averager::updated_parameters() {
  using enum GradientWatcher::Edits;
  const OptimizerOptions& options = context_.options;
  const auto edits = options.edits_between_passes ? AllowedBetweenPasses : Refused;
  parameters_.update({reduction_, exchange_->sends_early() && !alone_ ? edits : Allowed,
                      options.backward_passes_per_step, copies(), context_.job,
                      options.op != Sum && context_.set_id == 0});
  return parameters_.all();
}

bool Averager::on_pass(const GradientWatcher::Pass& pass) try {
  if (alone_) return false;
  if (context_.options.check_replicas) probe_.on_pass(pass);
  return exchange_->on_pass(pass);
} catch (const Error& error) {
  translate_error(error);
  throw;
}

void Averager::forget() {
  for (const Parameter& parameter : parameters_.all()) parameter.watcher->forget();
  exchange_->note_use_of_results();
  averaged_ = false;
}

void Averager::set_passes(std::optional<int> passes) {
  context_.set_passes(passes);
  for (const Parameter& parameter : parameters_.all()) parameter.watcher->set_passes(passes);
}

std::uint64_t Averager::last_arrival() {
  if (alone_) return 0;
  std::uint64_t last = 0;
  for (const Parameter& each : updated_parameters()) {
    const GradientWatcher::Observation seen = each.watcher->observe(each.value());
    if (seen.holds_pass) last = std::max(last, seen.arrival);
  }
  return last;
}

void Averager::synchronize(bool again) {
  synchronize(again ? Trigger::User : Trigger::Step);
}

void Averager::synchronize(Trigger trigger, bool is_only_for_update) {
  if (exchange_->combines_steps()) return;
  if (alone_) {
    end_exchange_alone(/*has_stepped=*/false);
    return;
  }
  const InStage stage(Stage::Synchronize);
  if (trigger == Trigger::User) note_step();
  exchange(trigger, is_only_for_update);
}

// Clearing some gradients of a backward pass and keeping others is an edit. Clearing them all only
// drops a batch.
void Averager::observe(std::span<Parameter> parameters) {
  int oldest_untouched = INT_MAX;
  for (Parameter& parameter : parameters) {
    if (parameter.watcher->reduction() != reduction_) {
      throw Error(ErrorCode::InvalidUsage,
                  concat("a later DistributedOptimizer reduces ", quote(parameter.op_name),
                         " with other options. Optimizers that share a parameter need the same."));
    }
    parameter.own = parameter.watcher->observe(parameter.value());
    if (!averaged_) parameter.own.status.add(GradientStatus::kFresh);
    oldest_untouched = std::min(oldest_untouched, parameter.own.untouched_since.value_or(INT_MAX));
  }
  for (Parameter& parameter : parameters) {
    if (parameter.own.cleared_since >= oldest_untouched)
      parameter.own.status.add(GradientStatus::kEdited);
  }
}

void Averager::run(Vote& vote, std::size_t parameters) const {
  bool some_update = false;
  try {
    vote.run(context_.runtime, context_.op_name("optimizer.step"), context_.set());
    const bool agree = vote.take_agreement();
    some_update = vote.take() != 0;
    if (agree) return;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Mismatch) throw;
  }
  if (some_update) {
    throw Error(ErrorCode::Mismatch,
                concat("some ranks step a sharded optimizer while others average again.", kNewLine,
                       "Skip a step on all ranks or on none: decide it from an averaged loss."));
  }
  throw Error(ErrorCode::Mismatch,
              concat("the ranks' optimizers differ in their options, or in the number, the names "
                     "or the order of their parameters; that of rank ",
                     context_.rank(), " has ", parameters));
}

// It has the form of the last vote, so that it meets the next vote of a rank that has left out this
// step, and does not wait for that rank forever.
void Averager::meet_for_update() {
  Vote vote;
  vote.add_hash(0);
  vote.add(1);
  monitor_.add_writes_to(vote, parameters_.all());
  while (absence_.first == context_.runtime.joins() && vote.size() < vote_size_) vote.add(0);
  run(vote, parameters_.all().size());
  monitor_.take_writes_from(vote);
}

std::optional<Error> Averager::refusal(std::span<const Parameter> parameters) const {
  const auto first_with = [&](GradientStatus::Flag flag) -> std::string {
    const auto found = std::ranges::find_if(
        parameters, [flag](const Parameter& each) { return each.status.has(flag); });
    return found == parameters.end() ? "" : quote(found->op_name);
  };
  if (const std::string name = first_with(GradientStatus::kUnderDdp); !name.empty()) {
    return Error(ErrorCode::InvalidUsage,
                 concat("DistributedDataParallel reduces ", name,
                        " too. Use either DDP or the DistributedOptimizer, not both."));
  }
  if (exchange_->combines_steps()) return std::nullopt;
  if (const std::string name = first_with(GradientStatus::kUnsupported); !name.empty()) {
    return Error(ErrorCode::InvalidArgument,
                 concat("the gradient ", name,
                        " cannot be sent. It must be dense or sparse COO, on cpu or cuda, and no "
                        "8-bit float."));
  }
  if (const std::string name = first_with(GradientStatus::kEdited); !name.empty()) {
    return Error(ErrorCode::InvalidUsage,
                 concat("the gradient ", name,
                        " was edited between backward() and synchronize(), while it was being "
                        "averaged.",
                        kNewLine,
                        "Call the DistributedOptimizer's synchronize() before you clip or scale "
                        "gradients, and its zero_grad() to clear them."));
  }
  return std::nullopt;
}

void Averager::exchange(Trigger trigger, bool is_only_for_update) {
  if (context_.take_number()) parameters_.name_gradients();
  const std::span<Parameter> parameters = updated_parameters();
  describe_in_timeline(parameters);
  parameters_.prefetch_gradients();
  observe(parameters);
  const std::uint64_t structure = parameters_.structure();
  Vote vote;
  vote.add_hash(mix(checksum_, parameters_.checksum()));
  vote.add(0);  // See meet_for_update().
  vote.add(structure_ != structure ? 1 : 0);
  vote.add(trigger == Trigger::ClosureWithLoss ? 0 : 1);
  vote.add(is_only_for_update && !averaged_ ? 0 : 1);
  monitor_.add_to(vote, parameters, /*may_be_moved=*/trigger == Trigger::User);
  exchange_->note_stale(parameters);
  for (const Parameter& parameter : parameters) vote.add(parameter.own.status.bits);
  exchange_->add_to(vote);
  run(vote, parameters.size());

  const Uninterruptible uninterruptible;
  structure_ = structure;
  vote_size_ = vote.size();
  probe_.on_vote();
  if (join_sync_) join_sync_->count_vote();
  const bool restructured = vote.take() != 0;
  all_have_losses_ = vote.take() == 0;
  is_only_for_update = vote.take() == 0;
  monitor_.take_from(vote, restructured);
  voters_ = context_.ranks - static_cast<int>(vote.absent().size());
  for (Parameter& parameter : parameters) {
    parameter.status = {vote.take()};
    parameter.watcher->set_copies(copies());
  }
  const std::pair absence(context_.runtime.joins(), vote.absent().size());
  const bool has_new_absence = std::exchange(absence_, absence) != absence && absence.second > 0;
  const std::optional<Error> refused = refusal(parameters);

  FirstError error;
  error.attempt([&] {
    exchange_->reduce(
        {parameters, restructured, has_new_absence, refused.has_value(), is_only_for_update}, vote);
  });
  averaged_ = !refused && !error && !exchange_->combines_steps() && !exchange_->has_scattered();
  for (const Parameter& parameter : parameters) {
    parameter.watcher->end_exchange(parameter.value(), averaged_ && parameter.status.is_due(),
                                    absence.first, trigger == Trigger::BeforeClosure);
  }
  if (trigger != Trigger::BeforeClosure) StepTracker::tick();
  error.rethrow();
  if (refused) throw Error(*refused);
  monitor_.judge(parameters);
}

void Averager::note_step(bool was_used) {
  averaged_ = false;
  for (const Parameter& parameter : updated_parameters()) {
    parameter.watcher->note_step(parameter.value(), was_used);
  }
}

at::Tensor Averager::run_update(const std::function<at::Tensor()>& update) {
  at::Tensor loss;
  FirstError error;
  error.attempt([&] { loss = update(); });
  error.attempt([&] { note_step(/*was_used=*/true); });
  exchange_->note_use_of_results();
  StepTracker::tick();
  error.rethrow();
  monitor_.after_update(parameters_.all());
  return loss;
}

void Averager::end_exchange_alone(bool has_stepped) {
  if (!watches_alone_) return;
  for (const Parameter& parameter : updated_parameters()) {
    parameter.watcher->end_exchange(parameter.value(), /*has_result=*/false, /*joins=*/0);
    parameter.watcher->note_step(parameter.value(), has_stepped);
  }
  StepTracker::tick();
}

at::Tensor Averager::step_alone(const Update& update, const Closure& closure) {
  at::Tensor loss = update(closure);
  end_exchange_alone(/*has_stepped=*/true);
  return loss;
}

// A line search must take the same turns on every rank.
at::Tensor Averager::joint_loss(const at::Tensor& loss) const {
  if (alone_ || !all_have_losses_) return loss;
  Call call(Collective::Allreduce, {.name = context_.op_name("optimizer.loss"),
                                    .op = context_.options.op,
                                    .process_set = context_.set()});
  return run_op(context_.runtime, std::move(call), loss.detach(), /*in_place=*/false);
}

// Each rank would update its share with its own gradients.
void Averager::require_synchronized() {
  if (alone_) return;
  const auto has_gradient = [](const Parameter& each) { return each.gradient().defined(); };
  if (averaged_ ? last_arrival() == 0 : std::ranges::none_of(updated_parameters(), has_gradient))
    return;
  throw Error(ErrorCode::InvalidUsage,
              "a sharded optimizer cannot step with a rank's own gradients. Call synchronize() "
              "after the last backward pass.");
}

// The closure has to run while the parameters are whole. Every optimizer that can be sharded calls
// it once, before all else, and so is given only its result.
at::Tensor Averager::step_sharded(const Update& update, const Closure& closure, bool synchronizes) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  if (synchronizes) {
    synchronize(loss.defined() ? Trigger::ClosureWithLoss : Trigger::Step,
                /*is_only_for_update=*/!optimizer_.has_step_hooks());
    loss = joint_loss(loss);
  } else {
    require_synchronized();
  }
  const Closure evaluated = [&loss] { return loss; };
  const auto step = [&] {
    return exchange_->combine(parameters_.all(),
                              [&] { return update(closure ? evaluated : nullptr); });
  };
  if (alone_) return step();
  const bool has_whole_gradients = !exchange_->has_scattered();
  if (has_whole_gradients) meet_for_update();
  monitor_.before_sharded_update(parameters_.all(), has_whole_gradients);
  return run_update(step);
}

at::Tensor Averager::step(const Update& update, const Closure& closure) {
  return as_update(closure, [&](const Closure& watched) {
    if (context_.options.sharded) return step_sharded(update, watched, /*synchronizes=*/true);
    if (alone_) return step_alone(update, watched);
    if (exchange_->combines_steps()) {
      exchange(Trigger::Step);
      const Uninterruptible uninterruptible;
      return run_update(
          [&] { return exchange_->combine(parameters_.all(), [&] { return update(watched); }); });
    }
    // An optimizer need not call its closure first, so what backward has left is averaged anyway.
    averaged_ |= static_cast<bool>(watched);
    synchronize(watched ? Trigger::BeforeClosure : Trigger::Step);
    if (!watched) return run_update([&] { return update(nullptr); });
    note_step();
    const Closure averaging = [&] {
      at::Tensor loss = watched();
      synchronize(loss.defined() ? Trigger::ClosureWithLoss : Trigger::ClosureWithoutLoss);
      note_step();
      return joint_loss(loss);
    };
    return run_update([&] { return update(averaging); });
  });
}

at::Tensor Averager::step_without_synchronize(const Update& update, const Closure& closure) {
  return as_update(closure, [&](const Closure& watched) {
    if (context_.options.sharded) return step_sharded(update, watched, /*synchronizes=*/false);
    return alone_ ? step_alone(update, watched) : run_update([&] { return update(watched); });
  });
}

}  // namespace halay::detail
