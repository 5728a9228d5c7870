#include "runtime/engine/unfinished_ops.h"

#include <halay/traits.h>

namespace halay {

void UnfinishedOps::end_without_data(Operation& operation, StepResults& results) {
  if (&operation == join_) {
    if (tracer_.is_on() && !operation.error) tracer_.end_join(operation);
    join_ = nullptr;
    all_joined_ = false;
    results.join_ended = true;
  }
  if (tracer_.is_on() && !operation.error && traits_of(operation.signature.collective).paired)
    tracer_.end_pair(operation);
  tracer_.release(operation);
  tracer_.record(operation, operation.error ? &*operation.error : nullptr);
  results.completed.push_back(&operation);
  retire(operation, results);
}

void UnfinishedOps::fail_all(const Error& error, StepResults& results) {
  while (!operations_.empty()) {
    operations_.front()->error = error;
    end_without_data(*operations_.front(), results);
  }
}

bool UnfinishedOps::is_on_device(std::uint64_t count) const {
  return std::ranges::any_of(operations_, [count](const Operation* operation) {
    return operation->number < count && operation->running &&
           operation->signature.device == DeviceKind::Cuda;
  });
}

Workload UnfinishedOps::survey(Duration now) {
  Workload workload;
  workload.admitted = admitted_;
  workload.unfinished = operations_.size();
  if (join_ != nullptr) workload.patient_call = "join()";
  for (Operation* operation : operations_) {
    const bool may_wait = operation == join_ || (operation->speculative && !operation->running);
    if (may_wait) operation->taken = now;
    const Duration age = now - operation->taken;
    workload.oldest = std::max(workload.oldest, age);
    const bool is_spared = operation->spared_until.load() > Clock::now();
    if (operation->timeout.count() > 0) {
      workload.has_timed_out |= !is_spared && age >= operation->timeout;
    } else if (!is_spared) {
      workload.oldest_without_timeout = std::max(workload.oldest_without_timeout, age);
    }
    workload.is_moving_data |= operation->running;
    workload.is_awaited |= operation->awaited;
  }
  return workload;
}

void UnfinishedOps::describe(RankState& state, Duration now) const {
  Operations oldest_first = operations_;
  std::erase(oldest_first, join_);
  std::ranges::sort(oldest_first, {}, &Operation::number);
  for (const Operation* op : oldest_first) {
    const Signature& s = op->signature;
    state.add({op->key, s.collective, std::max(now - op->taken, Duration(0)), op->running,
               s.origin.place, traits_of(s.collective).paired ? s.root : kAnyRank,
               op->fetch != nullptr});
  }
}

}  // namespace halay
