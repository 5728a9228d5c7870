#include "torch_ops/optimizer/replicas/drift_probe.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>

#include <bit>

#include "support/text.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/replicas/drift.h"
#include "torch_ops/optimizer/replicas/weight_sample.h"

namespace halay::detail {
namespace {

constexpr int kFirstProbe = 16;

// An op that no other rank submits keeps its memory for good.
constexpr int kMaxUnanswered = 32;

bool is_time_to_probe(int pass) {
  const auto number = static_cast<unsigned>(pass);
  return std::has_single_bit(number) && std::countr_zero(number) % 2 == 0;
}

}  // namespace

void DriftProbe::on_vote() {
  const std::scoped_lock lock(mutex_);
  sent_at_ = 0;
  watcher_ = nullptr;
  handle_ = {};
}

// A loop that always accumulates so many passes is probed only once, since that waits for a GPU.
void DriftProbe::on_pass(const GradientWatcher::Pass& pass) {
  if (pass.number < kFirstProbe || pass.number <= pass.number_before) return;
  if (!context_.is_live()) return;
  const std::scoped_lock lock(mutex_);
  const at::NoGradGuard no_grad;
  if (watcher_ == &pass.watcher && poll(handle_)) {
    watcher_ = nullptr;
    --unanswered_;
    judge(pass, std::exchange(handle_, {}));
  }
  if (pass.number > sent_at_ && unanswered_ < kMaxUnanswered && is_time_to_probe(pass.number) &&
      is_comparable(pass.parameter)) {
    send(pass);
  }
}

// The op's name makes ranks pair only probes of the same parameter after the same number of
// exchanges. That number includes the exchanges of other optimizers that share the parameter.
void DriftProbe::send(const GradientWatcher::Pass& pass) {
  sent_at_ = pass.number;
  ++unanswered_;
  const std::uint64_t joins = context_.runtime.joins();
  const std::uint64_t exchanges = pass.epoch.joins == joins ? pass.epoch.exchanges : 0;
  Call call(
      AllgatherOptions{context_.early_op_name(concat("optimizer.replicas.", pass.name, '.', joins,
                                                     '.', exchanges, '.', pass.number)),
                       context_.set()});
  call.speculative = true;
  const at::Tensor values = sample_values(pass.parameter, pass.number);
  handle_ = launch_async(context_.runtime, std::move(call),
                         at::empty({1, values.numel()}, at::kDouble).copy_(values),
                         /*in_place=*/false);
  watcher_ = &pass.watcher;
}

void DriftProbe::judge(const GradientWatcher::Pass& pass, const Handle& handle) const {
  at::Tensor values;
  try {
    values = synchronize(handle);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::RankLeft) return;
    throw;
  }
  std::vector<int> ranks;
  std::ranges::set_difference(context_.members, work_of(handle).absent(),
                              std::back_inserter(ranks));
  const double allowed =
      rounding_gap(pass.parameter.scalar_type(), std::max(magnitude_of(values), 0.01));
  Drift drift{pass.name, {}, ranks.front(), 0};
  for (std::int64_t i = 1; i < values.size(0); ++i) {
    const double gap = gap_between(values[i], values[0]);
    if (gap <= allowed) continue;
    drift.ranks.push_back(ranks[i]);
    drift.gap = std::max(drift.gap, gap);
  }
  if (drift.ranks.empty()) return;
  report_drift(drift, concat("No gradient has been averaged in ", pass.number,
                             " backward passes. Step the distributed optimizer and not the inner "
                             "one, or call synchronize() before each update, as before SAM's "
                             "first_step() and second_step()."));
}

}  // namespace halay::detail
