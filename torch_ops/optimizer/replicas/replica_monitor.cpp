#include "torch_ops/optimizer/replicas/replica_monitor.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>
#include <halay/hooks.h>

#include "support/text.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/replicas/check_replicas.h"

namespace halay::detail {
namespace {

constexpr std::uint64_t kCheckIsOff = 1, kWantsAll = 2, kSampleIsLate = 4, kMayBeMoved = 8;
constexpr std::uint64_t kLacksGradients = 16;
constexpr std::uint64_t kNoWrite = 2, kWrite = 4, kUnusualWrite = 8;  // Beside kCheckIsOff.

// Where ranks round differently, every sample differs. So after comparing the values of one, the
// monitor ignores differing hashes for this many votes.
constexpr int kCooldownVotes = 6;

}  // namespace

void ReplicaMonitor::before_sharded_update(std::span<const Parameter> parameters,
                                           bool has_whole_gradients) {
  if (!context_.options.check_replicas || joins_ != context_.runtime.joins()) return;
  if (std::exchange(were_written_, false) || has_seen_drift_) {
    const Uninterruptible uninterruptible;
    due_ = Check::All;
    may_be_moved_ = false;
    judge(parameters);
  }
  if (has_whole_gradients && !sample_.is_taken()) gradients_.take(parameters, round_);
  take_sample(parameters);
}

void ReplicaMonitor::after_update(std::span<const Parameter> parameters) {
  if (!context_.options.check_replicas) return;
  if (context_.options.sharded) {
    writes_.note_update(parameters);
    return;
  }
  if (wants_all_ && has_seen_drift_ && checksums_.empty()) {
    for (const Parameter& each : parameters) {
      checksums_.push_back(is_comparable(each.value()) ? checksum_of(each.value()) : 0);
    }
  }
  take_sample(parameters);
}

void ReplicaMonitor::take_sample(std::span<const Parameter> parameters) {
  if (!context_.options.check_replicas || sample_.is_taken() || wants_all_) return;
  sample_.take(parameters, round_);
}

void ReplicaMonitor::add_to(Vote& vote, std::span<const Parameter> parameters, bool may_be_moved) {
  if (const std::uint64_t joins = context_.runtime.joins(); std::exchange(joins_, joins) != joins) {
    round_ = cooldown_ = 0;
    has_seen_drift_ = were_written_ = false;
    checksums_.clear();
    sample_.clear();
    gradients_.clear();
  }
  take_sample(parameters);
  const bool has_gradients = gradients_.is_taken();
  const bool is_ready = sample_.is_ready() && (!has_gradients || gradients_.is_ready());
  vote.add((context_.options.check_replicas ? 0 : kCheckIsOff) | (wants_all_ ? kWantsAll : 0) |
           (is_ready ? 0 : kSampleIsLate) | (may_be_moved ? kMayBeMoved : 0) |
           (has_gradients ? 0 : kLacksGradients));
  vote.add_hash(is_ready ? mix(sample_.hash(), has_gradients ? gradients_.hash() : 0) : 0);
  add_writes_to(vote, parameters);
}

void ReplicaMonitor::add_writes_to(Vote& vote, std::span<const Parameter> parameters) {
  const auto [is_written, is_unusual] = writes_.take(parameters);
  vote.add((context_.options.check_replicas ? 0 : kCheckIsOff) | (is_written ? kWrite : kNoWrite) |
           (is_unusual ? kUnusualWrite : 0));
}

void ReplicaMonitor::take_writes_from(Vote& vote) {
  const std::uint64_t flags = vote.take();
  if ((flags & kCheckIsOff) != 0) return;
  // A write on only some ranks is unusual too.
  were_written_ |= (flags & kUnusualWrite) != 0 || flags == (kWrite | kNoWrite);
  if (were_written_) note_voters(vote);
}

void ReplicaMonitor::take_from(Vote& vote, bool restructured) {
  const std::uint64_t flags = vote.take();
  const bool samples_agree = vote.take_agreement();
  take_writes_from(vote);
  due_ = Check::None;
  if ((flags & kCheckIsOff) != 0) return;
  may_be_moved_ = (flags & kMayBeMoved) != 0;
  has_gradients_ = (flags & kLacksGradients) == 0;
  if (restructured) checksums_.clear();
  wants_all_ = restructured || (flags & kWantsAll) != 0;
  if (wants_all_) {
    due_ = Check::All;
  } else if ((flags & kSampleIsLate) != 0) {
    return;
  } else if (cooldown_ > 0) {
    --cooldown_;
  } else if (!samples_agree) {
    due_ = Check::Sample;
    cooldown_ = kCooldownVotes;
  }
  // The sample moves on only in votes that count, or some parameters would never be compared.
  if (cooldown_ == 0 || due_ != Check::None) ++round_;
  sample_.clear();
  gradients_.clear();
  if (due_ != Check::None) note_voters(vote);
}

void ReplicaMonitor::note_voters(const Vote& vote) {
  voters_.clear();
  std::ranges::set_difference(context_.members, vote.absent(), std::back_inserter(voters_));
}

void ReplicaMonitor::judge(std::span<const Parameter> parameters) {
  const Check check = std::exchange(due_, Check::None);
  if (check == Check::None) return;
  const at::NoGradGuard no_grad;
  const std::optional<Drift> drift =
      check == Check::All ? compare_all(parameters) : compare_sample(parameters);
  wants_all_ = drift.has_value();  // So each step fails until the replicas agree.
  const bool is_first = !std::exchange(has_seen_drift_, wants_all_);
  has_agreed_ |= !drift;
  if (drift && !(check == Check::All && may_be_moved_ && is_first))
    report_drift(*drift, likely_cause());
  if (check == Check::Sample && has_gradients_) compare_gradients(parameters);
}

std::optional<Drift> ReplicaMonitor::compare_all(std::span<const Parameter> parameters) {
  magnitudes_.assign(parameters.size(), 0);
  const std::vector<std::uint64_t> after_step = std::exchange(checksums_, {});
  MaxVote vote;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value();
    const bool comparable = is_comparable(value);
    const at::Tensor on_host = comparable ? value.detach().cpu() : at::Tensor();
    if (comparable) magnitudes_[i] = magnitude_of(on_host);
    vote.add(comparable ? 0 : 1);
    vote.add_hash(after_step.empty() ? checksum_of(on_host) : after_step[i]);
  }
  vote.run(context_.runtime, context_.op_name("optimizer.replicas"), context_.set());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const bool comparable = vote.take() == 0;
    if (vote.take_agreement() || !comparable) continue;
    if (auto drift = compare_weights(parameters, i, parameters[i].value())) return drift;
  }
  return std::nullopt;
}

// The user may have mended the weights since the sample was taken, so the present ones decide.
// Not so after a sharded update, which has mixed the ranks' weights.
std::optional<Drift> ReplicaMonitor::compare_sample(std::span<const Parameter> parameters) {
  for (const auto& [position, values] : sample_.parts()) {
    std::optional<Drift> drift = compare_weights(parameters, position, values);
    if (drift && !context_.options.sharded)
      drift = compare_weights(parameters, position, parameters[position].value());
    if (drift) return drift;
  }
  return std::nullopt;
}

void ReplicaMonitor::compare_gradients(std::span<const Parameter> parameters) const {
  for (const auto& [position, values] : gradients_.parts()) {
    double magnitude = 0;
    std::optional<Drift> drift = compare(parameters[position], values, magnitude, {&magnitude, 1});
    if (!drift) continue;
    drift->parameter += ".grad";
    report_drift(*drift,
                 "The last sharded update has taken each share from another of these gradients. "
                 "After synchronize(), all ranks must clip or edit them alike.");
  }
}

std::optional<Drift> ReplicaMonitor::compare_weights(std::span<const Parameter> parameters,
                                                     std::size_t position,
                                                     const at::Tensor& values) {
  return compare(parameters[position], values, magnitudes_[position], magnitudes_);
}

// Each rank measures its distance from the first. Another shape or dtype is a Mismatch of the op.
// `magnitude` is the parameter's among `magnitudes`.
std::optional<Drift> ReplicaMonitor::compare(const Parameter& parameter, const at::Tensor& values,
                                             double& magnitude,
                                             std::span<const double> magnitudes) const {
  const std::string name = context_.op_name("optimizer.replicas." + parameter.name);
  const at::Tensor own = values.detach().cpu();
  const at::Tensor reference =
      run_op(context_.runtime, Call(Collective::Broadcast, voters_.front(), {name, context_.set()}),
             own, /*in_place=*/false);

  // A value that is near zero now keeps the errors from when it was larger.
  magnitude = std::max(magnitude, magnitude_of(reference));
  const double least = std::min(std::ranges::max(magnitudes), 1.0) / 100;
  const double gap = gap_between(own, reference);
  const bool differs =
      gap > rounding_gap(parameter.value().scalar_type(), std::max(magnitude, least));
  const at::Tensor gaps = run_op(context_.runtime, Call(AllgatherOptions{name, context_.set()}),
                                 at::tensor(differs ? gap : 0.0, at::kDouble), /*in_place=*/false);

  Drift drift{parameter.name, {}, voters_.front(), 0};
  for (std::int64_t i = 0; i < gaps.numel(); ++i) {
    const double each = gaps.const_data_ptr<double>()[i];
    if (each > 0) drift.ranks.push_back(voters_.at(i));
    drift.gap = std::max(drift.gap, each);
  }
  return drift.ranks.empty() ? std::nullopt : std::optional(std::move(drift));
}

std::string ReplicaMonitor::likely_cause() const {
  const std::vector<std::string> all = synchronize(
      allgather_text(context_.runtime, concat(has_agreed_ ? '+' : '-', optimizer_.learning_rates()),
                     {context_.op_name("optimizer.replicas.rates"), context_.set()}));
  const std::vector<int>& ranks = context_.members;
  std::vector<Opinion> rates;
  bool have_agreed = false;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i].empty()) continue;
    have_agreed |= all[i].front() == '+';
    rates.push_back({all[i].substr(1), {ranks[i]}});
  }
  if (!have_agreed) {
    return "They differ at the first step. Call broadcast_parameters() before training, after "
           "lazy modules have run once. Forward must not change weights, as Embedding's max_norm "
           "does.";
  }
  if (const std::string text = describe_disagreement("the learning rate", rates); !text.empty()) {
    return concat("The likely cause: ", text,
                  ". A scheduler must see the same values on all ranks, such as an averaged loss, "
                  "and take the same steps, also around join().");
  }
  return "The likely cause: weights or optimizer state that only some ranks have loaded or "
         "changed, or an update whose gradients were not averaged, as when the inner optimizer is "
         "stepped directly.";
}

}  // namespace halay::detail
