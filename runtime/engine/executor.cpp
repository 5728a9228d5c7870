#include "runtime/engine/executor.h"
#include "runtime/backends/captures.h"

#include "runtime/collectives/requests.h"
#include "runtime/core/key.h"
#include "runtime/core/log.h"
#include "support/text.h"

namespace halay {

Executor::Executor(const Membership& membership, UnfinishedOps& unfinished, Tracer& tracer,
                   const std::function<void()>& wake)
    : membership_(membership),
      unfinished_(unfinished),
      tracer_(tracer),
      gpu_(make_gpu(membership.settings, wake)),
      stand_ins_(gpu_.get(), membership.place.local_rank),
      in_flight_(tracer) {}

BackendSet* Executor::set_of(int id) const {
  const auto found = std::ranges::find(sets_, id, [](auto& set) { return set->members().id; });
  return found == sets_.end() ? nullptr : found->get();
}

bool Executor::settle_set(int id, bool free) {
  const BackendSet* set = set_of(id);
  if (set == nullptr || is_abandoned_) return true;
  if (in_flight_.is_busy(*set) || (free && gpu_ && gpu_->is_launching())) return false;
  if (!free) return true;
  in_flight_.forget(*set);
  std::erase_if(sets_, [&](const auto& each) { return each.get() == set; });
  return true;
}

void Executor::start(const Round& round, const HealthMonitor& health, StepResults& results) {
  const Clock::time_point now = tracer_.is_on() ? Clock::now() : Clock::time_point{};
  launched_.clear();
  agreed_.clear();
  std::optional<cuda::IgnoreCaptures> ignore_captures;  // For the allocation of results.
  for (std::size_t i = 0; i < round.size(); ++i) {
    prefetch_ahead(round, i);
    auto& operation = static_cast<Operation&>(*round[i]);
    if (&operation == unfinished_.join()) {
      unfinished_.note_all_joined();
      continue;
    }
    if (operation.signature.device == DeviceKind::Cuda && !ignore_captures) {
      enter_device();
      ignore_captures.emplace();
    }
    const std::size_t before = launched_.size();
    const std::size_t count =
        prepare(operation, health, results) ? tensor_count(operation.signature) : 0;
    for (std::uint32_t index = 0; index < count; ++index) {
      if (operation.buffers(index).bytes == 0) continue;
      // In place: copying what has just been written stalls the processor.
      launched_.emplace_back(&operation, index, count > 1);
      fill_agreed(operation, index, agreed_.emplace_back());
    }
    operation.incomplete = operation.unretired = launched_.size() - before;
    operation.running = operation.unretired > 0;
    operation.decided = std::max(now, operation.submitted);  // A stand-in is younger.
    tracer_.release(operation);
    if (!operation.running) {
      unfinished_.end_without_data(operation, results);
    } else if (is_eager(operation)) {
      finish_eagerly(operation, results);
    }
    if (operation.cargo.eager_ranks > 0) operation.cargo.payloads.clear();
  }
  if (agreed_.empty()) return;

  for (Fused& fused : fuse(agreed_, membership_.settings.fusion_threshold)) {
    std::vector<OpTensor> tensors;
    tensors.reserve(fused.positions.size());
    for (const std::size_t position : fused.positions) tensors.push_back(launched_[position]);
    in_flight_.start(*set_of(agreed_[fused.positions.front()].members->id), std::move(fused.batch),
                     std::move(tensors));
  }
}

// Takes the op's one tensor off the round's lists again.
void Executor::finish_eagerly(Operation& operation, StepResults& results) {
  BackendSet& set = *set_of(operation.members->id);
  const std::span tensor(&launched_.back(), 1);
  fill_batch(eager_, agreed_.back());
  eager_.is_eager = true;
  tracer_.start(eager_, tensor);
  {
    const Phase phase("EAGER_FINISH", eager_);
    set.finish_eagerly(eager_, operation.cargo);
  }
  if (eager_.recorder != nullptr)
    tracer_.finish(eager_, set.choose(eager_, DeviceKind::Cpu).name(), tensor);
  launched_.pop_back();
  agreed_.pop_back();
  results.completed.push_back(&operation);
  unfinished_.retire(operation, results);
}

// False if the op has failed.
bool Executor::prepare(Operation& operation, const HealthMonitor& health, StepResults& results) {
  const Signature& signature = operation.signature;
  const bool stands_in = operation.members == nullptr;
  if (stands_in) {
    operation.members = &set_of(signature.process_set)->members();
    operation.submitted = Clock::now();
    unfinished_.admit(operation, health.now());
    ++results.stand_ins;
  }
  if (!operation.error && !operation.absent.empty()) operation.error = object_to_absence(operation);
  if (operation.error) return false;
  if (stands_in) stand_ins_.equip(operation);
  const Traits& traits = traits_of(signature.collective);
  if (!traits.uneven && !traits.in_blocks) return true;
  const CollectiveRules& rules = rules_of(signature.collective);
  if (const std::string text = rules.mismatch(operation, membership_.tree); !text.empty()) {
    operation.error.emplace(ErrorCode::Mismatch,
                            concat(format_op(operation.key, signature), ": ", text));
    return false;
  }
  rules.settle(operation);
  // A caching allocator may hand out memory that work queued on the caller's stream still uses.
  if (signature.device == DeviceKind::Cuda && traits.uneven && !stands_in) {
    operation.ready.push_back(gpu_->mark_again(operation.stream));
  }
  return true;
}

bool Executor::progress(StepResults& results) {
  const bool moved = in_flight_.advance(results.completed, finished_);
  for (Operation* operation : finished_) unfinished_.retire(*operation, results);
  finished_.clear();
  unfinished_.end_join_if_due(results);
  return moved;
}

bool Executor::abandon(const Error& cause, StepResults& results) {
  is_abandoned_ = true;
  // A back end may have thrown after these had ended.
  for (Operation* operation : std::exchange(finished_, {})) unfinished_.retire(*operation, results);
  const BatchesInFlight::Abandoned left = in_flight_.abandon();
  for (const auto& set : sets_) set->free_cpu_backends();
  is_device_stuck_ = left.is_device_stuck;
  for (Operation* operation : left.stuck) stuck_.push_back(std::move(operation->owner));
  for (Operation* operation : left.spoiled) {
    // Its waiter may have gone on, and so owns its error.
    tracer_.record(*operation, &cause);
    results.spoiled.push_back(operation);
    unfinished_.retire(*operation, results);
  }
  if (!left.spoiled.empty()) {
    // The application may never call again, and would then keep what it got. An elastic one votes.
    const Operation& first = *left.spoiled.front();
    log(membership_.settings.log_level, membership_.is_elastic ? LogLevel::Info : LogLevel::Error,
        concat("the GPU of rank ", membership_.tree.in_job(membership_.place.rank),
               " did not finish ", format_op(first.key, first.signature),
               ", so its result and all later ones are undefined: ", cause.reason()));
  }
  return left.had_batches;
}

void Executor::stop_backends() {
  if (std::exchange(is_abandoned_, true)) return;
  is_device_stuck_ = in_flight_.abandon().is_device_stuck;
}

}  // namespace halay
